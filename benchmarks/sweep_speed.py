"""Time whole `sweep` and `evaluate --snapshots` commands, on an idle Linux machine.

python benchmarks/sweep_speed.py {train,plan,snapshots}
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

import torch
from analysis_speed import measure

SWEEP = ["-m", "analysis", "sweep", "sac"]
SAC = "bivwac_sac_continuous.py"


def time_command(*arguments, core_count=None):
    """The wall-clock seconds of one Python command, start-up included."""
    return measure(*arguments, cores=sorted(os.sched_getaffinity(0))[:core_count])[0]


def benchmark_training(directory, args):
    """One run on one core, against a sweep of two runs on two cores."""
    flags = ["--total-timesteps", args.steps, "--learning-starts", 1000]
    script = [SAC, "--env-id", "Hopper-v5", "--alpha", 0.5, *flags]
    time_command(*script, "--total-timesteps", 1010, "--run-dir", directory / "warm")  # fills the compiler's cache
    one = time_command(*script, "--run-dir", directory / "one", core_count=1)
    axes = ["--env-ids", "Hopper-v5", "--alphas", 0.5, "--seeds", 1, 2]
    two = time_command(*SWEEP, *axes, "--out", directory / "two", "--", *flags, core_count=2)
    print(f"one run: {args.steps / one:.0f} steps/s; sweep: {2 * args.steps / two:.0f} steps/s; {2 * one / two:.2f}x")


def benchmark_planning(directory, args):
    """Repeat the command of a finished sweep, whose runs are copies of one with another alpha and seed."""
    template = directory / "template"
    time_command(SAC, "--env-id", "Hopper-v5", "--total-timesteps", 1000, "--hidden-size", 16, "--run-dir", template)
    checkpoint = torch.load(template / "checkpoint.pt", weights_only=True)
    for alpha_count, seed_count in [(1, 1), (15, 20), (100, 3)]:
        out = directory / f"{alpha_count}x{seed_count}"
        alphas, seeds = [(index + 1) / 200 for index in range(alpha_count)], range(seed_count)
        for alpha in alphas:
            for seed in seeds:
                run = shutil.copytree(template, out / f"Hopper-v5__sac__alpha{alpha}__seed{seed}")
                checkpoint["config"] |= {"alpha": alpha, "seed": seed}
                torch.save(checkpoint, run / "checkpoint.pt")
                (run / "config.json").write_text(json.dumps(checkpoint["config"]))
        seconds = time_command(*SWEEP, "--env-ids", "Hopper-v5", "--alphas", *alphas, "--seeds", *seeds, "--out", out)
        print(f"{alpha_count} alphas x {seed_count} seeds, all finished: {seconds:.1f} s", flush=True)


def benchmark_snapshots(directory, args):
    """Untrained SAC policies on HalfCheetah, whose episodes always take 1,000 steps."""
    small, large = directory / "small", directory / "large"
    flags = ["--env-id", "HalfCheetah-v5", "--total-timesteps", 5, "--snapshot-frequency", 1]
    time_command(SAC, *flags, "--run-dir", small)
    for index in range(args.runs):
        shutil.copytree(small, large / str(index))
    for label, path, episode_count in [("small", small, 1), ("large", large, 10), ("large, again", large, 10)]:
        seconds = time_command("-m", "analysis", "evaluate", path, "--snapshots", "--episodes", episode_count)
        print(f"{label}: {len(list(path.rglob('snapshots/*')))} snapshots x {episode_count} episodes: {seconds:.1f} s")


if __name__ == "__main__":
    benchmarks = {"train": benchmark_training, "plan": benchmark_planning, "snapshots": benchmark_snapshots}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--steps", type=int, default=6000, help="of each run in `train`")
    parser.add_argument("--runs", type=int, default=10, help="with five snapshots each, in `snapshots`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmarks[args.benchmark](Path(directory), args)
