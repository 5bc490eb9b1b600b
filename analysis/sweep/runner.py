"""The interface of a runner, and the loop that supervises one."""

import signal
import sys
import time
from collections.abc import Sequence
from typing import Protocol

from tqdm import tqdm

from ..scripts import Script
from .spec import RunSpec


class Runner(Protocol):
    """Trains the runs that it was constructed with. Progress and success are read from the run directories."""

    worker_count: int  # the most runs that train at once
    poll_seconds: float
    is_detached: bool  # whether the runs go on after the command's terminal closes or the command fails

    def start(self) -> None:
        """Start the runs without blocking."""

    def get_active_names(self) -> set[str]:
        """The names of the runs that are training or queued."""

    def stop(self) -> None:
        """Ask every run to checkpoint and exit, without blocking. It may be called again, or before `start`."""

    def describe_failure(self, spec: RunSpec) -> str:
        """What the run's own log does not say about its failure, or an empty string."""


def supervise_runs(script: Script, runner: Runner, specs: Sequence[RunSpec]) -> int:
    """Start the runs and show progress until all have ended. Return the signal that stopped them, or 0."""
    signals: list[int] = []
    pending = {spec.name: spec for spec in specs}
    is_stopping, ended_steps, finished_count = False, 0, 0
    bar = tqdm(
        total=sum(spec.total_timesteps for spec in specs),
        initial=sum(spec.read_step() for spec in specs),
        unit=" steps",
        unit_scale=True,
        smoothing=0,  # the estimate uses the mean speed, because runs start and end
        miniters=0,
        mininterval=0.5 if sys.stderr.isatty() else 60,
        delay=1e-3,
    )
    with bar, script.handle_stop_signals(signals.append):
        try:
            runner.start()
            while pending:
                time.sleep(runner.poll_seconds)
                if signals and not is_stopping:
                    if runner.is_detached and signals[0] == signal.SIGHUP:
                        break
                    bar.write("Stopping: each run writes a checkpoint first.", file=sys.stderr)
                    runner.stop()
                    is_stopping = True
                for spec in map(pending.pop, sorted(pending.keys() - runner.get_active_names())):
                    finished_count += spec.is_finished
                    ended_steps += spec.total_timesteps if spec.is_finished else spec.read_step()
                    if not spec.is_finished and not signals:
                        bar.total -= spec.total_timesteps - spec.read_step()
                        bar.write(f"Failed: {spec.name}", file=sys.stderr)
                bar.set_postfix_str(f"{finished_count} of {len(specs)} runs finished", refresh=False)
                bar.update(ended_steps + sum(spec.read_step() for spec in pending.values()) - bar.n)
        finally:
            if not runner.is_detached:
                runner.stop()
    return signals[0] if signals else 0
