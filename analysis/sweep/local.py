"""Train the runs of a sweep on this machine, one process each."""

import fcntl
import itertools
import os
import shlex
import subprocess
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TextIO

import joblib
import psutil

from .spec import RunSpec, drop_buffer

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def lock_log(log: TextIO, stop_event: threading.Event) -> bool:
    """Lock a run's log, unless stopped first. The run inherits the lock, so one that outlived its sweep holds it."""
    while not stop_event.is_set():
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            stop_event.wait(0.5)
    return False


def execute_run(spec: RunSpec, stop_event: threading.Event, drop_buffers: bool) -> None:
    """Run the command to its end, or until `stop_event` is set, when the script writes a checkpoint and exits."""
    if stop_event.is_set():
        return
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(spec.core_count))
    with spec.log_path.open("a", encoding="utf-8", buffering=1) as log:
        if not lock_log(log, stop_event):
            return
        spec.program.validate_source()
        print(f"$ {shlex.join(spec.command)}", file=log)
        process = subprocess.Popen(spec.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)
        while process.poll() is None:
            if stop_event.wait(0.05):
                process.terminate()
                process.wait()
        if process.returncode != 0:
            print(f"(exit status {process.returncode})", file=log)
        elif drop_buffers:
            drop_buffer(spec)


def get_available_memory() -> int:
    limits = [path.read_text().strip() for path in map(Path, CONTAINER_LIMITS) if path.exists()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def compute_worker_count(specs: Sequence[RunSpec], core_count: int, memory_bytes: int) -> int:
    """How many runs fit at once, even if they are the largest."""
    memory_totals = itertools.accumulate(sorted((spec.memory_bytes for spec in specs), reverse=True))
    core_limit = core_count // max(spec.core_count for spec in specs)
    return max(1, min(core_limit, sum(total <= memory_bytes for total in memory_totals)))


class LocalRunner:
    poll_seconds = 0.2
    is_detached = False

    def __init__(self, specs: Sequence[RunSpec], worker_count: int | None, drop_buffers: bool) -> None:
        self.specs, self.drop_buffers = specs, drop_buffers
        worker_count = worker_count or compute_worker_count(specs, joblib.cpu_count(), get_available_memory())
        self.worker_count = min(len(specs), worker_count)
        self.stop_event = threading.Event()

    def start(self) -> None:
        pool = ThreadPoolExecutor(self.worker_count)
        self.futures = {
            spec.name: pool.submit(execute_run, spec, self.stop_event, self.drop_buffers) for spec in self.specs
        }

    def get_active_names(self) -> set[str]:
        return {name for name, future in self.futures.items() if not future.done()}

    def stop(self) -> None:
        self.stop_event.set()

    def describe_failure(self, spec: RunSpec) -> str:
        return str(self.futures[spec.name].exception() or "")
