"""Turn runs into report.md, summary.csv, a LaTeX table and figures."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from .. import InputError
from .output import PAGE_NAME, ReportDirectory


@dataclass(frozen=True)
class Args:
    paths: tyro.conf.Positional[tuple[Path, ...]]
    """run directories, CleanRL's event files, monitor files, CSV files of curves, or directories that contain any"""
    out: Path = Path("report")
    """the output directory; an earlier report in it is replaced, and other files are kept"""
    window: int = 100_000
    """a run's score is its mean return over this many final steps"""
    at_step: int | None = None
    """score and draw every run as if it had ended at this step"""
    score: Literal["training", "evaluation"] = "training"
    """which returns are scored: the training episodes, or those of `evaluate --snapshots`"""
    baseline: str | None = None
    """the method to compare all others with (None: the same algorithm at alpha = 0.5)"""
    ignore_settings: tuple[str, ...] = ()
    """pool runs that differ only in these settings, named as in config.json"""
    include_unfinished: bool = False
    """score unfinished runs as they stand, instead of leaving them out"""
    decimal: Literal["point", "comma"] | None = None
    """the decimal mark of CSV files, needed only where a file is ambiguous"""


def main(argv: list[str], prog: str) -> int:
    write_report(tyro.cli(Args, args=argv, prog=prog, description=__doc__))
    return 0


def write_report(args: Args) -> None:
    output_directory = ReportDirectory(args.out)

    # Imported here because pandas, scipy and matplotlib take a second, which --help should not.
    from ..readers import DECIMAL_MARKS
    from ..readers.labels import normalize_text, parse_label
    from ..results.scores import ScoreOptions
    from ..results.summary import summarize_results
    from ..results.table import load_results
    from . import csv_tables, figures, latex, markup, page, plotting, tables

    options = ScoreOptions(args.window, args.at_step, args.score, args.include_unfinished, args.ignore_settings)
    results = load_results(args.paths, options, DECIMAL_MARKS.get(args.decimal))
    baseline = args.baseline
    if baseline and baseline not in results.methods:
        baseline = parse_label(normalize_text(baseline)).label
        if baseline not in results.methods:
            choices = ", ".join(map(repr, results.methods))
            raise InputError(f"--baseline {args.baseline!r} is none of the methods: {choices}")
    summary = summarize_results(results, baseline)
    score_tables = tables.create_score_tables(results, summary)
    results.notes += latex.warn_about_code_points(score_tables)

    files, captions = {}, {}
    for name, figure, caption in figures.draw_figures(results, summary):
        files[f"{name}.png"], files[f"{name}.pdf"] = plotting.render_figure(figure)
        captions[f"{name}.png"] = caption
    files[PAGE_NAME] = page.format_page(results, summary, score_tables, captions).encode()
    files["table.tex"] = latex.format_tables(score_tables).encode()
    files |= {name: markup.encode_csv(frame) for name, frame in csv_tables.create_csv_tables(results, summary).items()}
    backups = output_directory.replace_report(files)

    for note in [*results.notes, *(f"Kept a file that you may have edited as {path}." for path in backups)]:
        print(note, file=sys.stderr)
    for grid, caption in score_tables:
        print(markup.format_plain_table(grid), caption, sep="\n", end="\n\n")
    print(f"Wrote {args.out / PAGE_NAME}")
