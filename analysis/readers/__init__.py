"""Find the runs under the paths that a user names, and pass each to the reader of its format."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import InputError
from .cleanrl import RETURN_TAG, read_cleanrl
from .events import is_event_file
from .monitor import read_monitors
from .monitor_paths import find_evaluation_files, is_monitor_file
from .plain_csv import CSV_SUFFIXES, SUPPORTED_FORMATS, HeaderError, read_plain_csv
from .run import Run
from .run_directory import RUN_FILES, is_run_directory, read_run_directory

DECIMAL_MARKS: dict[str | None, str] = {"point": ".", "comma": ","}  # by the value of --decimal
REPORT_TABLES = ("summary.csv", "aggregate.csv", "scores.csv")
UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".feather", ".npz", ".gz")


def find_files(paths: Sequence[Path]) -> dict[Path, list[Path]]:
    """The files at or below `paths`, by directory. Each appears once, however many paths or links lead to it."""
    files: dict[Path, Path] = {}
    visited = set()
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if not path.is_dir():
            files.setdefault(path.parent.resolve() / path.name, path)
        for directory, subdirectories, names in os.walk(path, followlinks=True):
            resolved = Path(directory).resolve()
            subdirectories[:] = [] if resolved in visited else sorted(name for name in subdirectories if name[0] != ".")
            visited.add(resolved)
            for file in (Path(directory, name) for name in names):
                if file.name[0] != "." or is_monitor_file(file):
                    files.setdefault(resolved / file.name, file)
    directories = defaultdict(list)
    for resolved, file in sorted(files.items()):
        directories[resolved.parent].append(file)
    return directories


def read_runs(paths: Sequence[Path], notes: list[str], decimal: str | None = None) -> Iterator[Run]:
    """Yield every run under `paths`. Files that look like data but are skipped are named in `notes`."""
    if not paths:
        raise InputError("name at least one file or directory of runs")
    named_paths = {path.resolve() for path in paths}
    directories = find_files(paths)
    evaluation_files = find_evaluation_files(
        [file for files in directories.values() for file in files if is_monitor_file(file)]
    )
    notes += [f"Left out, an evaluation's monitor file: {file}." for file in sorted(evaluation_files)]

    for files in directories.values():
        directory = files[0].parent
        has_logs = True
        if is_run_directory(directory):
            yield read_run_directory(directory)
            files = [file for file in files if file.name not in RUN_FILES and file.resolve() in named_paths]
        elif monitors := [file for file in files if is_monitor_file(file) and file not in evaluation_files]:
            yield from read_monitors(monitors, notes)
        elif any(map(is_event_file, files)):
            if run := read_cleanrl(directory):
                yield run
            elif not is_run_directory(directory.parent):  # where `evaluate --snapshots` logs its curves
                notes.append(f"Skipped {directory}: its TensorBoard events have no {RETURN_TAG}.")
        else:
            has_logs = False

        for file in files:
            if is_monitor_file(file) or is_event_file(file):
                continue
            is_named = file.resolve() in named_paths
            if is_named or file.suffix.lower() in CSV_SUFFIXES:
                try:
                    yield from read_plain_csv(file, decimal)
                except HeaderError as error:
                    if is_named:
                        raise
                    if file.name not in REPORT_TABLES or not file.with_name("report.md").exists():
                        notes.append(f"Skipped a file: {error}.")
            elif file.suffix.lower() in UNSUPPORTED_SUFFIXES and not has_logs:
                notes.append(f"Skipped {file}: unsupported format ({file.suffix}). {SUPPORTED_FORMATS}.")
