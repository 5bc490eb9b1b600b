"""Read CSV files of curves, `method,env,seed,step,return` and optionally `length`, as spreadsheets save them."""

import codecs
import csv
import functools
import itertools
import math
import operator
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from .. import InputError
from .export_format import COUNT_COLUMN, EVALUATION, KIND_COLUMN, METADATA_COLUMN, apply_metadata, unescape_formula
from .labels import normalize_text, parse_label
from .run import Run

LABEL_COLUMNS = ("method", "env", "seed")
OPTIONAL_COLUMNS = ("length", COUNT_COLUMN)
NUMERIC_COLUMNS = ("step", "return", *OPTIONAL_COLUMNS)
REQUIRED_COLUMNS = (*LABEL_COLUMNS, "step", "return")
EXPORT_COLUMNS = (COUNT_COLUMN, KIND_COLUMN, METADATA_COLUMN)
CSV_SUFFIXES = (".csv", ".tsv")
SUPPORTED_FORMATS = "Supported are run directories, CleanRL's event files, monitor files and CSV files of curves"
DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 50
GROUPED_NUMBER = {  # by decimal mark: a number with thousands separators
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,'\u2019\s])\d{3}(\1\d{3})*(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.'\u2019\s])\d{3}(\1\d{3})*(,\d*)?"),
}

RunKey = tuple[str, str, str]


class HeaderError(InputError):
    """The file is not a CSV of curves."""


class RowError(InputError):
    def __init__(self, path: Path, line: int, problem: str) -> None:
        super().__init__(f"{path}, line {line}: {problem}")
        self.line = line


@dataclass
class Header:
    line: int
    delimiter: str
    names: list[str]

    @property
    def is_export(self) -> bool:
        return METADATA_COLUMN in self.names or {COUNT_COLUMN, KIND_COLUMN} <= set(self.names)

    @property
    def numeric_columns(self) -> list[str]:
        names = [name for name in NUMERIC_COLUMNS if name in self.names]
        return names if self.is_export else [name for name in names if name != COUNT_COLUMN]


@dataclass
class ParsedFile:
    """A file's content under one choice of decimal mark. The arrays hold the numeric columns, row after row."""

    training: dict[RunKey, array] = field(default_factory=lambda: defaultdict(lambda: array("d")))
    evaluation: dict[RunKey, array] = field(default_factory=lambda: defaultdict(lambda: array("d")))
    metadata: dict[RunKey, str] = field(default_factory=dict)
    first_grouped: tuple[int, str] | None = None  # the line and text of the first number with a thousands separator


def normalize_column_names(cells: list[str]) -> list[str]:
    return [cell.strip().lstrip("\ufeff").lower().replace(" ", "_") for cell in cells]


def find_header(path: Path) -> Header:
    with path.open(encoding="utf-8-sig") as file:
        candidates = [
            Header(number, delimiter, normalize_column_names(next(csv.reader([line], delimiter=delimiter), [])))
            for number, line in enumerate(itertools.islice(file, MAX_TITLE_LINES), start=1)
            for delimiter in DELIMITERS
        ]
    if not candidates:
        raise HeaderError(f"{path} is empty")
    header = max(candidates, key=lambda header: len(set(header.names) & set(REQUIRED_COLUMNS)))
    if missing := [name for name in REQUIRED_COLUMNS if name not in header.names]:
        if len(missing) == len(REQUIRED_COLUMNS) and path.suffix.lower() not in CSV_SUFFIXES:
            raise create_format_error(path)
        raise HeaderError(f"{path} has no column {', '.join(missing)}; expected {','.join(REQUIRED_COLUMNS)}")
    if repeated := [name for name in LABEL_COLUMNS + NUMERIC_COLUMNS if header.names.count(name) > 1]:
        raise RowError(path, header.line, f"the column {repeated[0]} appears twice")
    if header.is_export and (missing := [name for name in EXPORT_COLUMNS if name not in header.names]):
        raise RowError(path, header.line, f"this export has lost its column {missing[0]}")
    return header


def read_rows(path: Path, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, cells) for each data row. The header may repeat, where files were concatenated."""
    column_count, step_index = len(header.names), header.names.index("step")
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(
            itertools.islice(file, header.line, None), delimiter=header.delimiter, skipinitialspace=True
        )
        for cells in reader:
            line = header.line + reader.line_num
            if not "".join(cells).strip() or (cells[0].startswith("#") and not any(cells[1:])):
                continue
            if any(cells[column_count:]):
                raise RowError(path, line, f"{len(cells)} values under {column_count} columns; check commas and quotes")
            cells += [""] * (column_count - len(cells))
            if cells[step_index].strip().lower() != "step" or normalize_column_names(cells) != header.names:
                yield line, cells


@functools.cache
def create_run_key(*labels: str) -> RunKey:
    method, env, seed = (unescape_formula(normalize_text(label)) for label in labels)
    return parse_label(method).label, env, re.sub(r"^(\d+)[.,]0+$", r"\1", seed)


def parse_file(path: Path, header: Header, decimal: str) -> ParsedFile:
    other_mark = "," if decimal == "." else "."
    get_labels = operator.itemgetter(*map(header.names.index, LABEL_COLUMNS))
    columns = [(name, header.names.index(name)) for name in header.numeric_columns]
    is_export = header.is_export
    parsed = ParsedFile()
    for line, cells in read_rows(path, header):
        key = create_run_key(*get_labels(cells))
        if not all(key):
            raise RowError(path, line, f"the {LABEL_COLUMNS[key.index('')]} is empty")
        numbers = parsed.training
        if is_export:
            row = dict(zip(header.names, map(str.strip, cells), strict=False))
            if row[KIND_COLUMN].lower() == EVALUATION:
                numbers = parsed.evaluation
            elif row[KIND_COLUMN]:
                raise RowError(path, line, f"the {KIND_COLUMN} must be {EVALUATION} or empty, not {row[KIND_COLUMN]!r}")
            if (metadata := row[METADATA_COLUMN]) and parsed.metadata.setdefault(key, metadata) != metadata:
                problem = f"a second run of {key[0]} on {key[1]}, seed {key[2]}; pass the exports as separate files"
                raise RowError(path, line, problem)
        for name, index in columns:
            text = cells[index].strip().replace("\u2212", "-")
            if grouped := GROUPED_NUMBER[decimal].fullmatch(text):
                if other_mark in text and parsed.first_grouped is None:
                    parsed.first_grouped = line, text
                text = text.replace(grouped[1], "")
            try:
                if other_mark in text:
                    raise ValueError
                value = float(text.replace(decimal, ".")) if text or name not in OPTIONAL_COLUMNS else math.nan
            except ValueError:
                problem = f"{cells[index]!r} is not a number with the decimal mark {decimal!r}" if text else "is empty"
                raise RowError(path, line, f"the {name} {problem}") from None
            if name == "step" and not (value >= 0 and value.is_integer()):
                raise RowError(path, line, f"the step {cells[index]!r} is not a whole number of steps")
            numbers[key].append(value)
    return parsed


def parse_with_inferred_decimal(path: Path, header: Header) -> ParsedFile:
    """Use the decimal mark under which the whole file is valid. If both are, and they disagree, raise."""
    candidates, errors = [], []
    for decimal in ".,":
        try:
            candidates.append(parse_file(path, header, decimal))
        except RowError as error:
            errors.append(error)
    if not candidates:
        raise max(errors, key=lambda error: error.line)
    if len(candidates) == 2:
        # With commas as delimiters, the point in 1.234 is a decimal mark.
        ambiguous = candidates[0].first_grouped or (candidates[1].first_grouped if header.delimiter != "," else None)
        if ambiguous:
            line, text = ambiguous
            problem = f"the mark in {text} may separate decimals or thousands; pass --decimal point or --decimal comma"
            raise RowError(path, line, problem)
    return candidates[0]


def split_restarts(episodes: pd.DataFrame) -> list[pd.DataFrame]:
    """Two runs under one seed appear as steps that restart. Rows that are only out of order stay together."""
    steps = episodes["step"].to_numpy()
    boundaries = [0, *(np.flatnonzero(np.diff(steps) < 0) + 1), len(steps)]
    min_row_count = np.diff(boundaries).min()
    if min_row_count >= 10 or (min_row_count >= 2 and episodes["step"].duplicated().any()):
        return [episodes.iloc[start:end] for start, end in itertools.pairwise(boundaries)]
    return [episodes.sort_values("step", kind="stable")]


def create_format_error(path: Path) -> HeaderError:
    kind = path.suffix if path.suffix.lower() not in ("", *CSV_SUFFIXES) else "not CSV text"
    return HeaderError(f"{path} has an unsupported format ({kind}). {SUPPORTED_FORMATS}")


def describe_missing_metadata(path: Path) -> str:
    return (
        f"{path} records neither settings nor a window. If an earlier version's export wrote it, its scores are "
        "correct only up to the --window that it was exported with (100,000 steps by default), and without --at-step."
    )


def read_plain_csv(path: Path, decimal: str | None = None) -> Iterator[Run]:
    with path.open("rb") as file:
        prefix = file.read(4096)
    is_binary = b"\0" in prefix and not prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if is_binary:
        raise create_format_error(path)
    try:
        header = find_header(path)
        parsed = parse_file(path, header, decimal) if decimal else parse_with_inferred_decimal(path, header)
    except UnicodeDecodeError:
        if path.suffix.lower() not in (*CSV_SUFFIXES, ".txt"):
            raise create_format_error(path) from None
        raise InputError(f"{path} is not UTF-8 text; save it as “CSV UTF-8”") from None
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}") from None
    if not parsed.training:
        raise InputError(f"{path} has no rows below its header")

    def create_frame(numbers: array) -> pd.DataFrame:
        return pd.DataFrame(np.reshape(numbers, (-1, len(header.numeric_columns))), columns=header.numeric_columns)

    # Format 1 of `export` had these columns and no marker, so its files cannot be told from a user's own.
    notes = [describe_missing_metadata(path)] if {*REQUIRED_COLUMNS, "length"} == set(header.names) - {""} else []
    for key, numbers in parsed.training.items():
        label, env, seed = key
        create_run = functools.partial(Run, str(path), parse_label(label), env, seed, is_csv=True)
        if not header.is_export:
            yield from (create_run(episodes, notes=notes) for episodes in split_restarts(create_frame(numbers)))
            continue
        run = create_run(create_frame(numbers).sort_values("step", kind="stable"))
        if key in parsed.evaluation:
            run.evaluations = create_frame(parsed.evaluation[key]).sort_values("step", kind="stable")
        if key in parsed.metadata:
            run = apply_metadata(run, label, parsed.metadata[key])
        elif run.episodes[COUNT_COLUMN].notna().any():
            raise InputError(f"{path} has means of episodes but no {METADATA_COLUMN} for {label} on {env}, seed {seed}")
        yield run
