"""The runners of `sweep --batched`: one job on this machine, or one Slurm job for each GPU."""

import functools
import itertools
import math
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from ..slurm import Job, SlurmRunner
from ..spec import RunSpec
from .job import COORDINATOR_BYTES, MAX_RUN_COUNT, RUN_BYTES, USABLE_FRACTION, WORKER_BYTES, BatchedJob, JobOptions

SLURM_CORE_COUNT, SLURM_MAX_GIGABYTES = 16, 64  # for each GPU; --slurm-options overrides them


class BatchedRunner:
    poll_seconds = 0.5
    is_detached = False

    def __init__(self, specs: Sequence[RunSpec], options: JobOptions) -> None:
        self.worker_count = min(len(specs), options.max_run_count or MAX_RUN_COUNT)
        self.job = BatchedJob(specs, options, threading.Event())

    def start(self) -> None:
        self.future = ThreadPoolExecutor(1).submit(self.job.execute)

    def get_active_names(self) -> set[str]:
        if self.future.done():
            self.future.result()  # an error of the job as a whole, such as a device that is not available
            return set()
        return self.job.active_names

    def stop(self) -> None:
        self.job.stop_event.set()

    def describe_failure(self, spec: RunSpec) -> str:
        return ""


def execute_job(specs: Sequence[RunSpec], options: JobOptions, stop_event: threading.Event) -> None:
    BatchedJob(specs, options, stop_event).execute()


class BatchedSlurmRunner(SlurmRunner):
    def __init__(
        self,
        specs: Sequence[RunSpec],
        job_options: JobOptions,
        gpu_count: int,
        options: Mapping[str, str],
        minutes: int,
    ) -> None:
        gpu_options = {} if any(name.startswith(("gres", "gpus")) for name in options) else {"gres": "gpu:1"}
        run_count = gpu_count * (job_options.max_run_count or MAX_RUN_COUNT)
        super().__init__(specs, run_count, job_options.drop_buffers, {**gpu_options, **options}, minutes)
        self.job_options, self.gpu_count = job_options, gpu_count

    def submit_runs(self, specs: Sequence[RunSpec]) -> None:
        job_count = min(self.gpu_count, len(specs))
        bounds = [index * len(specs) // job_count for index in range(job_count + 1)]
        shares = [specs[start:end] for start, end in itertools.pairwise(bounds)]  # ordered by seed, so of equal cost
        core_count = min(SLURM_CORE_COUNT, 1 + max(map(len, shares)))
        run_bytes = max(sum(2 * RUN_BYTES + spec.buffer_bytes for spec in share) for share in shares)
        overhead_bytes = COORDINATOR_BYTES + core_count * WORKER_BYTES
        gigabytes = min(SLURM_MAX_GIGABYTES, math.ceil((overhead_bytes + run_bytes) / USABLE_FRACTION / 2**30))
        jobs = [Job(share, functools.partial(execute_job, share, self.job_options)) for share in shares]
        self.submit_array(jobs, core_count, gigabytes, parallelism=len(jobs))
