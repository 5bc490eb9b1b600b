"""The sparse-reward study: TRPO on MountainCarContinuous-v0 under each loss, with the states that it visits.

Trains what is missing, then draws. Flags after -- go to the TRPO script:  -- --no-norm-reward
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from .. import InputError
from ..output import check_directory_path
from .output import SPARSE_TABLE, StudyDirectory
from .visits_record import STATES, record

if TYPE_CHECKING:
    from ..sweep.spec import RunSpec

ENV_ID = "MountainCarContinuous-v0"
FIGURE_NAMES = ("sparse_curves", "sparse_visits", "sparse_phase")
RESERVED_FLAGS = ("--env-id", "--alpha", "--seed", "--run-dir", "--total-timesteps", "--correction", "--no-correction")


@dataclass(frozen=True)
class Args:
    runs: Path = Path("runs/sparse")
    """the directory that contains the run directories"""
    out: Path = Path("runs/sparse-report")
    """the figures go to figures/ in this directory, and the table of runs to results/"""
    seeds: tuple[int, ...] = tuple(range(10))
    """the seeds of each loss"""
    total_timesteps: int = 200_000
    """environment steps of each run; its score is the mean return over the second half"""


def plan_study_runs(args: Args, flags: list[str]) -> list["RunSpec"]:
    """The MSE, AVEC as the BiVWAC paper runs it, and AVEC with the correction that the slides derive."""
    if not args.seeds:
        raise InputError("--seeds needs at least one seed")
    if args.total_timesteps < 2000:
        raise InputError("--total-timesteps must be at least 2000, so that an episode ends in the second half")
    for flag in flags:
        if flag.partition("=")[0].replace("_", "-") in RESERVED_FLAGS:
            raise InputError(f"the study sets {flag} for each run, so it cannot follow the --")

    from ..sweep.grid import plan_runs

    flags = [*flags, "--total-timesteps", str(args.total_timesteps)]
    uncorrected = plan_runs("trpo", [ENV_ID], [0.5, 0.0], args.seeds, flags, args.runs)
    return uncorrected + plan_runs("trpo", [ENV_ID], [0.0], args.seeds, [*flags, "--correction"], args.runs)


def main(argv: list[str], prog: str) -> int:
    separator_index = argv.index("--") if "--" in argv else len(argv)
    args = tyro.cli(Args, args=argv[:separator_index], prog=prog, description=__doc__)
    check_directory_path("--runs", args.runs)
    output_directory = StudyDirectory(args.out, "visits", list(FIGURE_NAMES), [SPARSE_TABLE])
    specs = plan_study_runs(args, argv[separator_index + 1 :])
    for spec in specs:
        if (spec.directory / "checkpoint.pt").exists() and not (spec.directory / STATES).exists():
            raise InputError(f"{spec.directory} holds a run whose states were not recorded; choose another --runs")
    for spec in specs:
        if not spec.is_finished:
            record(spec.flags)  # in this process, which spares 30 start-ups

    # Imported here because pandas, scipy and matplotlib take a second, which --help and an input error should not.
    from ..report.markup import encode_csv, format_plain_table
    from .visits_figures import draw_curves, draw_phase_portraits, draw_visits
    from .visits_table import Study

    study = Study([spec.directory for spec in specs], window=args.total_timesteps // 2)
    output_directory.write_tables({SPARSE_TABLE: encode_csv(study.runs.round(4))})
    print(format_plain_table(study.create_table()))
    for name, draw_figure in zip(FIGURE_NAMES, (draw_curves, draw_visits, draw_phase_portraits), strict=True):
        output_directory.write_figure(name, draw_figure(study))
    return 0
