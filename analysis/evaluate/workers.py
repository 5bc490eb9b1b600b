"""Play snapshots, in this process or in a pool of workers."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from .. import InputError
from ..scripts import load_script, open_script
from .episodes import Episode, load_policy, open_env, play_episode, read_policy_config
from .lockstep import play_in_lockstep, supports_lockstep

POOL_THRESHOLD_SECONDS = 6.0  # a worker takes seconds to import torch, so less work than this stays in one process


@dataclass(frozen=True)
class SnapshotJob:
    path: Path
    algorithm: str
    script_path: Path | None
    episode_count: int
    seed: int


@dataclass(frozen=True)
class SnapshotResult:
    job: SnapshotJob
    episodes: list[Episode]
    error: str = ""


def play_snapshot(job: SnapshotJob) -> SnapshotResult:
    """Each snapshot gets a new environment and the same seed, so no result depends on the order or the worker."""
    try:
        with open_script(job.algorithm, job.script_path) as script:
            policy = load_policy(script, job.path, deterministic=True)
            args = script.load_args(read_policy_config(job.path))
            with open_env(script, args, job.seed) as env:
                if job.episode_count > 1 and supports_lockstep(env):
                    return SnapshotResult(job, play_in_lockstep(script, args, job.path, env, job.episode_count))
                return SnapshotResult(job, [play_episode(env, policy) for _ in range(job.episode_count)])
    except InputError as error:
        return SnapshotResult(job, [], str(error))
    except Exception:
        return SnapshotResult(job, [], traceback.format_exc())


def exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def initialize_worker() -> None:
    threading.Thread(target=exit_with_parent, daemon=True).start()


def play_in_worker(job: SnapshotJob) -> SnapshotResult:
    try:
        with load_script(job.algorithm).handle_cli_errors():  # a signal raises SystemExit, which closes the environment
            return play_snapshot(job)
    except SystemExit:
        os._exit(1)  # the pool would catch the exception and keep the worker


def play_snapshots(jobs: Sequence[SnapshotJob], worker_count: int) -> Generator[SnapshotResult]:
    """Yield the results as they complete. Closing the generator ends the workers."""
    pending, started_at = deque(jobs), time.monotonic()
    while pending:
        yield play_snapshot(pending.popleft())
        remaining_seconds = (time.monotonic() - started_at) / (len(jobs) - len(pending)) * len(pending)
        if min(worker_count, len(pending)) > 1 and remaining_seconds > POOL_THRESHOLD_SECONDS:
            yield from play_in_pool(pending, min(worker_count, len(pending)))
            return


def play_in_pool(jobs: Sequence[SnapshotJob], worker_count: int) -> Generator[SnapshotResult]:
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), initialize_worker)
    try:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # inherited: only this process handles Ctrl-C
        try:
            futures = [pool.submit(play_in_worker, job) for job in jobs]
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for future in as_completed(futures):
            yield future.result()
    finally:
        pool.terminate_workers()
