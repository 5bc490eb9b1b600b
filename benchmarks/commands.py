"""Whole commands from launch to exit, and the cost of each optional flag. Needs Linux.

python benchmarks/commands.py {startup,flags}
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from race import ROOT, build_script_command, format_spread, get_cores, run_race

ALGORITHMS = ("sac", "ppo", "trpo")
OPTIONAL_FLAGS = ("--correction", "--final-alpha 0.01", "--snapshot-frequency 10000", "--track", "--no-compile")


def time_commands(label, commands):
    durations = []
    for argv in commands:
        start = time.perf_counter()
        subprocess.run([sys.executable, *map(str, argv)], cwd=ROOT, check=True, capture_output=True)
        durations.append(time.perf_counter() - start)
    print(f"{label}: {format_spread(durations, 1)} s", flush=True)


def time_startup(directory):
    for program in ("bivwac_sac_continuous.py", "critic_compare.py sac", "-m analysis sweep", "-m analysis report"):
        time_commands(f"{program} --help", [[*program.split(), "--help"]] * 3)
    for algorithm in ALGORITHMS:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(directory / f"cache-{algorithm}")
        commands = []
        for seed in range(4):
            flags = "--alpha", seed / 100, "--seed", seed, "--run-dir", directory / f"{algorithm}{seed}"
            commands.append(build_script_command(algorithm, "--total-timesteps", 301, *flags).argv)
        time_commands(f"{algorithm} on Ant-v4 through one update, cold cache", commands[:1])
        time_commands("  warm cache, new alpha and seed", commands[1:])


def time_flags(directory):
    os.environ["WANDB_MODE"] = "offline"
    for algorithm in ("sac", "ppo"):
        variants = ["--seed 1", *OPTIONAL_FLAGS, *["--anneal-lr"] * (algorithm == "ppo")]
        commands = {flags: build_script_command(algorithm, *flags.split()) for flags in variants}
        results = run_race(commands, get_cores(1), directory / algorithm, round_count=3)
        for flags in variants[1:]:
            ratios = results[flags].rates / results[variants[0]].rates
            print(f"{algorithm} {flags}: {format_spread(ratios)} of the default speed", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        {"startup": time_startup, "flags": time_flags}[sys.argv[1]](Path(directory))
