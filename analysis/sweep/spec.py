"""One run of a sweep: its command, its resource needs, and the state of its directory."""

import ast
import contextlib
import fcntl
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..config import read_json
from ..scripts import load_script

PROCESS_BYTES = 700_000_000  # the memory of a run, excluding its replay buffer
DIRECTORY_BYTES, LOG_BYTES_PER_STEP = 8_000_000, 12  # the disk space of a run, excluding its replay buffer


def hash_syntax_tree(path: Path) -> str:
    """A digest that ignores comments and formatting. Unlike a script's SCRIPT_SHA256, it needs no torch import."""
    return hashlib.sha256(ast.dump(ast.parse(path.read_bytes())).encode()).hexdigest()


@dataclass(frozen=True)
class Program:
    """What the runs of a sweep execute: a training script, or the critic study on one."""

    command: tuple[str, ...]
    script_path: Path
    script_digest: str  # when the sweep was planned

    def validate_source(self) -> None:
        if hash_syntax_tree(self.script_path) != self.script_digest:
            raise RuntimeError(f"not started, because {self.script_path} was edited after the sweep began")


@dataclass(frozen=True)
class RunSpec:
    directory: Path
    program: Program
    flags: tuple[str, ...]  # complete, --run-dir included
    total_timesteps: int
    core_count: int = 1
    buffer_bytes: int = 0
    snapshot_bytes: int = 0
    inherited_flags: tuple[str, ...] = ()  # those of `flags` that a new run takes from an existing one

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def command(self) -> tuple[str, ...]:
        return *self.program.command, *self.flags

    @property
    def log_path(self) -> Path:
        return self.directory.parent / "logs" / f"{self.name}.log"

    @property
    def memory_bytes(self) -> int:
        return PROCESS_BYTES + self.buffer_bytes

    @property
    def is_finished(self) -> bool:
        """False also for a run that finished below `total_timesteps`, which is to be extended."""
        path = self.directory / "progress.json"
        progress = read_json(path) if path.exists() else {"finished": False}
        return progress["finished"] and progress["step"] >= self.total_timesteps

    def read_step(self) -> int:
        """The step of the last logged episode, which is more recent than the last checkpoint."""
        with contextlib.suppress(OSError, IndexError, ValueError), (self.directory / "episodes.csv").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 256))
            return min(int(file.read().split(b"\n")[-2].split(b",")[0]), self.total_timesteps)
        return 0


def estimate_disk_bytes(specs: Sequence[RunSpec], worker_count: int, drop_buffers: bool) -> int:
    """The peak space that these runs add. A checkpoint exists twice while it is being replaced."""
    buffers = sorted((spec.buffer_bytes for spec in specs), reverse=True)
    kept_buffers = sum(buffers[:worker_count] if drop_buffers else buffers)
    others = sum(DIRECTORY_BYTES + spec.snapshot_bytes + LOG_BYTES_PER_STEP * spec.total_timesteps for spec in specs)
    written = sum(path.stat().st_size for spec in specs for path in spec.directory.glob("**/*.pt"))
    return max(0, kept_buffers + others - written) + sum(buffers[:worker_count])


def drop_buffer(spec: RunSpec) -> None:
    """Remove the replay buffer from a finished run's checkpoint, of either format. A live run is left alone."""
    path = spec.directory / "checkpoint.pt"
    if not (spec.buffer_bytes and path.exists()):
        return
    script = load_script("sac")  # only for its file functions, which all scripts share
    with (spec.directory / "episodes.csv").open("ab") as lock, contextlib.suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if spec.is_finished:
            checkpoint = script.read_file(path, "run", mmap=True)  # mapped, so the buffer is never read
            if checkpoint["run"].get("buffer") is not None:
                checkpoint["run"]["buffer"] = None
                script.write_file(path, checkpoint)
