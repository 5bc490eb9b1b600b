"""Train the runs of a sweep as Slurm jobs, through submitit."""

import functools
import itertools
import math
import os
import shutil
import signal
import subprocess
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from .. import InputError
from .local import execute_run
from .spec import RunSpec

MAX_ARRAY_SIZE = 1000  # Slurm's default limit
MEMORY_OPTIONS = {"mem", "mem-per-cpu", "mem-per-gpu"}  # mutually exclusive in sbatch
MEMORY_VARIABLES = {"SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"}
RESERVED_OPTIONS = ("array", "nodes", "ntasks")  # prefixes


def parse_slurm_options(options: Sequence[str]) -> dict[str, str]:
    parsed = {}
    for option in options:
        name, separator, value = option.partition("=")
        name = name.lstrip("-").replace("_", "-")
        if not (name and separator):
            raise InputError(f"--slurm-options takes name=value, not {option}")
        if name.startswith(RESERVED_OPTIONS) and (name == "array" or value != "1"):
            raise InputError(f"--slurm-options cannot set {option}: each run is one job with one task")
        parsed[name] = value
    return parsed


class Job:
    """What runs on a node. The run directory holds all the state, so a requeued job repeats the same command."""

    def __init__(self, specs: Sequence[RunSpec], execute: Callable[[threading.Event], None]) -> None:
        self.specs, self.execute = specs, execute

    def __call__(self) -> None:
        self.stop_event = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: self.stop_event.set())
        # Slurm sends its warning signal to every process of a job. The script inherits this mask, and so survives it.
        warning = {getattr(signal, f"SIG{submitit.JobEnvironment.USR_SIG}")}
        pool = ThreadPoolExecutor(1, initializer=signal.pthread_sigmask, initargs=(signal.SIG_BLOCK, warning))
        self.future = pool.submit(self.execute, self.stop_event)
        self.wait_for_run()
        if self.stop_event.is_set():
            time.sleep(5)  # some clusters pre-empt with SIGTERM and then the warning, on which submitit requeues
        if unfinished := [spec for spec in self.specs if not spec.is_finished]:
            raise RuntimeError(f"a run did not finish; see {unfinished[0].log_path}") from self.future.exception()

    def wait_for_run(self) -> None:
        while not self.future.done():  # polled, because a signal handler may enter this method a second time
            time.sleep(0.1)

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """Called by submitit on a pre-emption, or shortly before the time limit."""
        self.stop_event.set()
        self.wait_for_run()
        return submitit.helpers.DelayedSubmission(Job(self.specs, self.execute))


class SlurmRunner:
    poll_seconds = 5.0
    is_detached = True

    def __init__(
        self,
        specs: Sequence[RunSpec],
        worker_count: int | None,
        drop_buffers: bool,
        options: Mapping[str, str],
        minutes: int,
    ) -> None:
        self.specs, self.drop_buffers, self.options, self.minutes = specs, drop_buffers, options, minutes
        self.worker_count = min(len(specs), worker_count or 256)
        self.directory = specs[0].log_path.parent / "slurm"
        self.job_ids: dict[str, str] = {}

    def query_job_ids(self) -> set[str]:
        """The ids of the user's queued and running jobs. Unlike sacct, squeue needs no accounting."""
        # Without --all, squeue omits hidden partitions. Its SQUEUE_* variables are filters too.
        command = ["squeue", "--me", "--all", "--noheader", "--array", "--format=%i"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        return set(subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout.split())

    def get_id_path(self, spec: RunSpec) -> Path:
        return self.directory / f"{spec.name}.job"

    def start(self) -> None:
        """Submit the runs, except those whose jobs from an earlier command are still queued or running."""
        if not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
            raise InputError("--partition needs Slurm, and this machine has no sbatch, squeue and srun")
        try:
            active_ids = self.query_job_ids()
        except subprocess.CalledProcessError as error:
            raise InputError(f"squeue failed: {error.stderr.strip()}") from None
        for spec in self.specs:
            if self.get_id_path(spec).exists() and (job_id := self.get_id_path(spec).read_text()) in active_ids:
                self.job_ids[spec.name] = job_id
        if specs := [spec for spec in self.specs if spec.name not in self.job_ids]:
            self.submit_runs(specs)

    def submit_runs(self, specs: Sequence[RunSpec]) -> None:
        by_resources = defaultdict(list)
        for spec in specs:
            gigabytes = math.ceil(spec.memory_bytes / 2**30) + 1  # one more for the compiler
            job = Job([spec], functools.partial(execute_run, spec, drop_buffers=self.drop_buffers))
            by_resources[spec.core_count, gigabytes].append(job)
        for (core_count, gigabytes), group in by_resources.items():
            for jobs in itertools.batched(group, MAX_ARRAY_SIZE):
                self.submit_array(jobs, core_count, gigabytes, self.worker_count * len(jobs) // len(self.specs))

    def submit_array(self, jobs: Sequence[Job], core_count: int, gigabytes: int, parallelism: int) -> None:
        options: dict[str, object] = {"requeue": True, "ntasks": 1, "cpus-per-task": core_count, "time": self.minutes}
        options["job-name"] = f"bivwac-{zlib.crc32(bytes(self.directory)):08x}"
        if MEMORY_OPTIONS.isdisjoint(self.options) and MEMORY_VARIABLES.isdisjoint(os.environ):
            options["mem"] = f"{gigabytes}G"
        options |= self.options
        executor = submitit.SlurmExecutor(self.directory, max_num_timeout=1000)
        executor.update_parameters(
            array_parallelism=max(1, parallelism),
            stderr_to_stdout=True,
            # Spelled with underscores, these replace submitit's defaults instead of repeating them.
            additional_parameters={name.replace("-", "_"): value for name, value in options.items()},
            # Without --ntasks, srun starts one copy per allocated CPU. Slurm 22.05's does not inherit --cpus-per-task.
            srun_args=["--ntasks=1", f"--cpus-per-task={options['cpus-per-task']}"],
        )
        try:
            submissions = executor.submit_array(jobs)
        except FailedJobError as error:
            raise InputError(f"Slurm rejected the jobs: {error}") from None
        for job, submission in zip(jobs, submissions, strict=True):
            for spec in job.specs:
                self.job_ids[spec.name] = submission.job_id
                self.get_id_path(spec).write_text(submission.job_id)

    def get_active_names(self) -> set[str]:
        try:
            active_ids = self.query_job_ids()
        except subprocess.CalledProcessError:  # a busy controller does not end the sweep
            return {spec.name for spec in self.specs if not spec.is_finished}
        return {name for name, job_id in self.job_ids.items() if job_id in active_ids}

    def stop(self) -> None:
        if self.job_ids:
            subprocess.run(["scancel", "--quiet", *self.job_ids.values()], check=False)

    def describe_failure(self, spec: RunSpec) -> str:
        return f"Slurm's log: {self.directory / self.job_ids[spec.name]}_0_log.out"
