"""Dispatch to a command. Each command's module has a `main(argv, prog)` that returns the exit status."""

import argparse
import gc
import importlib
import os
import signal
import sys

from . import InputError

COMMANDS = {  # name: (module, summary)
    "sweep": ("sweep.command", "train a grid of environments, alphas and seeds, on local cores or on Slurm"),
    "report": ("report.command", "turn runs into tables and figures"),
    "export": ("report.export", "pack runs into one small CSV that report can read"),
    "evaluate": ("evaluate.command", "measure a saved policy, and record a video of it"),
    "lesson": ("studies.lesson", "draw the figures of the lesson"),
    "visits": ("studies.visits", "run and draw the sparse-reward study"),
}


def main(argv: list[str], prog: str = f"python -m {__package__}") -> int:
    parser = argparse.ArgumentParser(prog=prog, description="From runs to tables and figures.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    try:
        # Imported late, so that no command waits for the libraries of another.
        module = importlib.import_module(f".{COMMANDS[command][0]}", __package__)
        return module.main(argv[1:], f"{parser.prog} {command}")
    except BrokenPipeError:  # as after `--dry-run | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 1
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def run_console(prog: str = "bivwac-analysis") -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # not every console has ± and α
    if sys.argv[1:2] == ["report"]:
        gc.set_threshold(400_000)  # at the default, garbage collection takes a tenth of its time
    sys.exit(main(sys.argv[1:], prog))


if __name__ == "__main__":
    run_console(f"python -m {__package__}")
