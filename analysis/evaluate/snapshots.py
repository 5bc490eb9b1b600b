"""`evaluate --snapshots`: find the snapshots under some paths, play those without a result, and record them."""

import contextlib
import glob
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .. import InputError
from ..scripts import Script, load_edited_script, load_script, open_script
from .episodes import (
    DEFAULT_EPISODE_COUNT,
    DEFAULT_SEED,
    get_source_hash,
    read_policy_config,
    validate_policy,
    validate_spaces,
)
from .record import TABLE_NAME, EvaluationRecord, compute_checksum, load_record, save_record, write_curves
from .workers import SnapshotJob, SnapshotResult, play_snapshots

SAVE_INTERVAL_SECONDS = 1.0  # the most completed work of a run that a kill can lose


@dataclass
class RunEvaluation:
    directory: Path
    script: Script
    record: EvaluationRecord
    pending: dict[SnapshotJob, int]  # each with its snapshot's checksum
    saved_at: float = 0.0

    def add_result(self, result: SnapshotResult) -> None:
        step, checksum = int(result.job.path.stem), self.pending.pop(result.job)
        if not result.error:
            self.record.episodes[step], self.record.checksums[step] = result.episodes, checksum
        if not self.pending:
            self.write_files()
        elif self.record.episodes and time.monotonic() - self.saved_at > SAVE_INTERVAL_SECONDS:
            save_record(self.script, self.record, self.directory)
            self.saved_at = time.monotonic()

    def write_files(self) -> None:
        if self.record.episodes:
            save_record(self.script, self.record, self.directory)
            write_curves(self.record, self.directory)


def find_snapshots(paths: Sequence[Path]) -> dict[Path, dict[int, Path]]:
    """The snapshots of each run directory under `paths`, by step."""
    runs: dict[Path, dict[int, Path]] = {}
    for path in paths:
        if not path.is_dir():
            raise InputError(
                f"--snapshots needs directories, and {path} {'is a file' if path.exists() else 'is missing'}"
            )
        matches = [path / match for match in glob.glob("**/snapshots/", root_dir=path, recursive=True)]
        found = {}
        for directory in sorted(matches) or [path] * (path.name == "snapshots"):
            run_directory = directory.parent.resolve()
            files = [file for file in (run_directory / "snapshots").glob("*.pt") if file.stem.isdecimal()]
            if files:
                found[run_directory] = dict(sorted((int(file.stem), file) for file in files))
        if not found:
            raise InputError(f"no snapshots under {path}; train with --snapshot-frequency to keep them")
        runs |= found
    return runs


def read_run_config(snapshots: dict[int, Path]) -> tuple[Path, dict[str, Any]]:
    """The last snapshot that can be read, and its configuration."""
    first, *others = snapshots.values()
    for path in reversed(others):
        with contextlib.suppress(InputError):  # it is reported when it is played
            return path, read_policy_config(path)
    return first, read_policy_config(first)


def plan_evaluations(
    runs: dict[Path, dict[int, Path]], script_path: Path | None, episode_count: int | None, seed: int | None
) -> list[RunEvaluation]:
    """Validate every run, and list its snapshots that have no result yet. Nothing is written."""
    edited = load_edited_script(script_path) if script_path else None
    evaluations, validated_keys, notes = [], set(), {}
    for directory, snapshots in runs.items():
        sample_path, config = read_run_config(snapshots)
        algorithm, source_hash = config["algorithm"], get_source_hash(config)
        is_edited = edited and algorithm == edited.ALGORITHM and source_hash != load_script(algorithm).SCRIPT_SHA256
        run_script_path = script_path if is_edited else None
        with open_script(algorithm, run_script_path) as script:
            record = select_record(load_record(directory), script.SCRIPT_SHA256, source_hash, episode_count, seed)
            pending = {}
            for step, path in snapshots.items():
                if (checksum := compute_checksum(path)) != record.checksums.get(step):
                    pending[SnapshotJob(path, algorithm, run_script_path, record.episode_count, record.seed)] = checksum
                    record.episodes.pop(step, None)
                    record.checksums.pop(step, None)
            args = script.load_args(config)
            if pending and (key := (algorithm, source_hash, args.env_id, args.env_kwargs)) not in validated_keys:
                notes[source_hash] = validate_policy(script, sample_path, config)
                validate_spaces(script, args, sample_path)
                validated_keys.add(key)
        evaluations.append(RunEvaluation(directory, script, record, pending))
    for note in filter(None, notes.values()):
        print(note, file=sys.stderr)
    return evaluations


def select_record(
    saved: EvaluationRecord | None, script_hash: str, source_hash: str, episode_count: int | None, seed: int | None
) -> EvaluationRecord:
    """The saved record if its results still apply, or else an empty one. Omitted settings take the saved values."""
    saved = saved or EvaluationRecord(DEFAULT_EPISODE_COUNT, DEFAULT_SEED, script_hash)
    empty = EvaluationRecord(episode_count or saved.episode_count, saved.seed if seed is None else seed, script_hash)
    supersedes_script = script_hash == source_hash != saved.script_sha256  # the run's own source is now at hand
    if (empty.episode_count, empty.seed) != (saved.episode_count, saved.seed) or supersedes_script:
        return empty
    return saved


def evaluate_snapshots(evaluations: Sequence[RunEvaluation], worker_count: int) -> int:
    """Play the pending snapshots and write each run's files, also when interrupted. Return the exit status."""
    owners = {job: evaluation for evaluation in evaluations for job in evaluation.pending}
    done_count = sum(len(evaluation.record.episodes) for evaluation in evaluations)
    print(f"{len(evaluations)} runs with snapshots: {done_count} evaluated, {len(owners)} to do.")
    errors: dict[Path, str] = {}
    try:
        with contextlib.closing(play_snapshots(list(owners), worker_count)) as results:
            for result in tqdm(results, total=len(owners), unit=" snapshots", disable=None, leave=False):
                owners[result.job].add_result(result)
                if result.error:
                    errors[result.job.path] = result.error
    finally:
        for evaluation in evaluations:
            evaluation.write_files()
    if errors:
        print(*dict.fromkeys(errors.values()), sep="\n", file=sys.stderr)
        print(f"{len(errors)} snapshots failed. The same command retries them:", *errors, sep="\n    ", file=sys.stderr)
        return 1
    print(f"Each run's results are in its {TABLE_NAME}, and in TensorBoard under eval/.")
    return 0
