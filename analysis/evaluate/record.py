"""A run's evaluation results. evaluations.json is the record; evaluations.csv and the curves derive from it."""

import json
import os
import statistics
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from .. import InputError
from ..config import read_json
from ..scripts import Script
from .episodes import Episode

RECORD_NAME, TABLE_NAME = "evaluations.json", "evaluations.csv"
# A subdirectory is a separate run to TensorBoard, so neither side's purge_step touches the other's curves.
EVENTS_DIRECTORY, EVENTS_SUFFIX = "evaluation", ".evaluation"


def compute_checksum(snapshot_path: Path) -> int:
    """A checksum of a snapshot's content, from its zip directory. A resume may rewrite a snapshot."""
    try:
        with zipfile.ZipFile(snapshot_path) as archive:
            return zlib.crc32(repr([entry.CRC for entry in archive.infolist()]).encode())
    except zipfile.BadZipFile:  # loading it reports the damage
        return -1


@dataclass
class EvaluationRecord:
    episode_count: int
    seed: int
    script_sha256: str  # of the script that played the episodes
    checksums: dict[int, int] = field(default_factory=dict)  # by step
    episodes: dict[int, list[Episode]] = field(default_factory=dict)  # by step

    def format_table(self) -> bytes:
        rows = [
            f"{step},{value!r},{length}\n" for step in sorted(self.episodes) for value, length in self.episodes[step]
        ]
        return "".join(["step,return,length\n", *rows]).encode()


def load_record(directory: Path) -> EvaluationRecord | None:
    """The saved record, if any. Files of these names that `evaluate` did not write are rejected."""
    path = directory / RECORD_NAME
    if not path.exists():
        if os.path.lexists(directory / TABLE_NAME):
            raise InputError(f"{directory / TABLE_NAME} has no {RECORD_NAME}, so evaluate did not write it; move it")
        return None
    try:
        record = EvaluationRecord(**read_json(path))
        record.checksums = {int(step): checksum for step, checksum in record.checksums.items()}
        record.episodes = {int(step): [Episode(*row) for row in rows] for step, rows in record.episodes.items()}
    except (TypeError, ValueError, AttributeError):
        raise InputError(f"{path} was not written by evaluate; move it") from None
    return record


def save_record(script: Script, record: EvaluationRecord, directory: Path) -> None:
    """Replace the files that are out of date, each atomically, and the record first."""
    contents = {RECORD_NAME: json.dumps(vars(record), sort_keys=True).encode(), TABLE_NAME: record.format_table()}
    for name, content in contents.items():
        if not (directory / name).exists() or (directory / name).read_bytes() != content:
            script.write_file(directory / name, content)


def write_curves(record: EvaluationRecord, directory: Path) -> None:
    """Write the mean return and length of each snapshot as one event file, named by the checksum of its data."""
    from torch.utils.tensorboard import SummaryWriter

    directory = directory / EVENTS_DIRECTORY
    final_suffix, pattern = f"-{zlib.crc32(record.format_table()):08x}", f"events.out.tfevents.*{EVENTS_SUFFIX}*"
    if any(directory.glob(pattern + final_suffix)):
        return
    for path in list(directory.glob(pattern)):
        path.unlink()
    with SummaryWriter(str(directory), purge_step=0, filename_suffix=EVENTS_SUFFIX) as writer:
        for step, episodes in sorted(record.episodes.items()):
            returns, lengths = zip(*episodes, strict=True)
            writer.add_scalar("eval/episodic_return", statistics.fmean(returns), step)
            writer.add_scalar("eval/episodic_length", statistics.fmean(lengths), step)
    for path in list(directory.glob(pattern)):
        path.rename(path.with_name(path.name + final_suffix))  # marks the file as complete
