"""Measure the time and peak memory of `report`, on an idle Linux machine: python benchmarks/report_speed.py"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from analysis_speed import measure

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

from analysis_helpers import write_run  # noqa: E402

EPISODE_COUNT, EPISODE_LENGTH = 5000, 200
ENVS = [f"Env{index}-v0" for index in range(5)]
ALPHAS = [0.0, 1e-4, 0.5]


def write_grid(directory: Path, run_count: int, source: str) -> None:
    rng = np.random.default_rng(0)
    directory.mkdir()
    seeds = range(run_count // len(ENVS) // len(ALPHAS))
    for index, (env, alpha, seed) in enumerate(itertools.product(ENVS, ALPHAS, seeds)):
        returns = (np.linspace(0, rng.uniform(2000, 4000), EPISODE_COUNT) + rng.normal(0, 300, EPISODE_COUNT)).round(4)
        if source == "directories":
            write_run(directory / str(index), returns, length=EPISODE_LENGTH, env_id=env, alpha=alpha, seed=seed)
        else:
            steps = EPISODE_LENGTH * np.arange(1, EPISODE_COUNT + 1)
            rows = {"method": f"sac alpha={alpha}", "env": env, "seed": seed, "step": steps, "return": returns}
            pd.DataFrame(rows).to_csv(directory / "curves.csv", mode="a", header=index == 0, index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs="+", default=[300, 3000])
    parser.add_argument("--source", choices=["directories", "csv"], default="directories")
    args = parser.parse_args()
    for run_count in args.runs:
        with tempfile.TemporaryDirectory() as directory:
            write_grid(Path(directory, "runs"), run_count, args.source)
            seconds, memory = measure("-m", "analysis", "report", f"{directory}/runs", "--out", f"{directory}/report")
        print(f"{run_count} runs of {EPISODE_COUNT} episodes as {args.source}: {seconds:.1f} s, {memory:.0f} MB")


if __name__ == "__main__":
    main()
