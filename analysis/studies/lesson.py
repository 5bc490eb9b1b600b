"""Draw the figures of docs/lesson.md, and print the numbers behind them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from .. import InputError
from .output import RETURNS_TABLE, VALUES_TABLE, StudyDirectory


@dataclass(frozen=True)
class Args:
    figures: tyro.conf.Positional[tuple[Literal["fit", "chain", "hopper"], ...]] = ("fit", "chain", "hopper")
    """the figures to draw"""
    out: Path = Path("runs/lesson")
    """the figures go to figures/ in this directory"""
    alphas: tuple[float, ...] = (0.0, 0.01, 0.5)
    """fit, chain: the weights of the squared bias"""
    level: float = 0.5
    """fit: the constant in the target"""
    intercept: bool = False
    """fit: give the model a constant term"""
    updates: int = 10_000
    """chain: gradient steps"""
    gamma: float = 0.9
    """chain: the discount factor"""
    terminate: bool = True
    """chain: a fall ends the episode; otherwise it leads back to the first state"""
    first_value: float = 0.0
    """chain: what all values start from"""
    runs: Path | None = None
    """hopper: a directory of SAC runs, whose curves go to results/ in --out (None: the curves in docs/results)"""


def main(argv: list[str], prog: str) -> int:
    args = tyro.cli(Args, args=argv, prog=prog, description=__doc__)
    for name, rule, is_valid in (
        ("alphas", "one or more numbers in [0, 1)", args.alphas and all(0 <= alpha < 1 for alpha in args.alphas)),
        ("updates", "in [1, 1000000]", 1 <= args.updates <= 1_000_000),
        ("gamma", "in [0, 0.999]", 0 <= args.gamma <= 0.999),
        ("level", "finite", math.isfinite(args.level)),
        ("first_value", "finite", math.isfinite(args.first_value)),
    ):
        if not is_valid:
            raise InputError(f"--{name.replace('_', '-')} must be {rule}, not {getattr(args, name)}")
    table_names = [RETURNS_TABLE, VALUES_TABLE] if args.runs and "hopper" in args.figures else []
    output_directory = StudyDirectory(args.out, "lesson", [f"lesson_{name}" for name in args.figures], table_names)

    # Imported here because torch and matplotlib take seconds, which --help and an input error should not.
    from ..report import markup
    from . import lesson_figures, lesson_hopper

    results_directory = args.out / "results" if args.runs else lesson_hopper.COMMITTED_RESULTS
    if args.runs and table_names:
        output_directory.write_tables(lesson_hopper.encode_tables(args.runs))
    draw_functions = {
        "fit": lambda: lesson_figures.draw_fit(args.alphas, args.level, args.intercept),
        "chain": lambda: lesson_figures.draw_chain(
            args.alphas, args.updates, args.gamma, args.terminate, args.first_value
        ),
        "hopper": lambda: lesson_figures.draw_hopper(results_directory),
    }
    for name in args.figures:
        figure, table = draw_functions[name]()
        print(f"\n{markup.format_plain_table(table)}")
        output_directory.write_figure(f"lesson_{name}", figure)
    return 0
