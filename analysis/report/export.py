"""Pack runs into one small CSV, from which `report` gives the same scores and curves."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from .. import InputError
from ..output import check_directory_path, write_atomically


@dataclass(frozen=True)
class Args:
    paths: tyro.conf.Positional[tuple[Path, ...]]
    """anything that `report` reads"""
    out: Path = Path("curves.csv")
    """the file to write, which must not exist yet"""
    window: int = 100_000
    """keep every episode in this many final steps; `report` rejects a longer window"""
    decimal: Literal["point", "comma"] | None = None
    """the decimal mark of CSV files, needed only where a file is ambiguous"""


def check_output_path(path: Path) -> None:
    check_directory_path("--out", path.parent)
    if os.path.lexists(path):
        raise InputError(f"--out {path} exists and would be overwritten")


def main(argv: list[str], prog: str) -> int:
    args = tyro.cli(Args, args=argv, prog=prog, description=__doc__)
    check_output_path(args.out)
    # Imported here because pandas takes a second, which --help should not.
    from ..readers import DECIMAL_MARKS, read_runs
    from .export_table import create_export_table
    from .markup import encode_csv

    notes: list[str] = []
    table, run_count = create_export_table(
        read_runs(args.paths, notes, DECIMAL_MARKS.get(args.decimal)), args.window, notes
    )
    content = encode_csv(table)
    check_output_path(args.out)  # reading many runs takes a while
    write_atomically(args.out, content)
    for note in notes:
        print(note, file=sys.stderr)
    print(f"Wrote {run_count} runs to {args.out}, {len(content) / 1000:,.0f} kB")
    return 0
