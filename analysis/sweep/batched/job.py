"""Split the runs of a job into cohorts that fit in memory, and train one cohort after another."""

import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import joblib
import torch
from torch.utils._pytree import tree_leaves

from ... import InputError
from ..local import get_available_memory, lock_log
from ..spec import RunSpec
from . import UnsupportedEditError
from .cohort import Batch, Cohort
from .interface import SacArgs, SacScript, load_program
from .source import validate_source
from .tracing import AgentTrace, trace_settings
from .worker import write_error

MAX_RUN_COUNT = 256  # a GPU is saturated well before, and a process may open only 1,024 files by default
COORDINATOR_BYTES = 3_000_000_000  # the compiler and CUDA's libraries
WORKER_BYTES = 300_000_000
RUN_BYTES = 20_000_000  # environments and logs
USABLE_FRACTION = 0.9


@dataclass(frozen=True)
class JobOptions:
    max_run_count: int | None = None
    drop_buffers: bool = False
    tf32: bool = False


@dataclass(frozen=True)
class PlannedRun:
    spec: RunSpec
    trace: AgentTrace
    compile: bool

    @property
    def host_bytes(self) -> int:
        """Its tensors exist in the worker, in shared memory, and in a checkpoint's temporary copies."""
        tensor_bytes = sum(tensor.nbytes for tensor in tree_leaves(self.trace.example))
        return RUN_BYTES + self.spec.buffer_bytes + 3 * tensor_bytes

    @property
    def device_bytes(self) -> int:
        """An upper bound: the inputs, and every intermediate result of an update."""
        intermediate_bytes = sum(node.meta.get("bytes", 0) for node in self.trace.update.graph.nodes)
        return intermediate_bytes + sum(tensor.nbytes for tensor in tree_leaves(self.trace.example))


def get_point_flags(spec: RunSpec) -> tuple[str, ...]:
    """The flags that a run shares with its other seeds."""
    return spec.flags[: len(spec.flags) - spec.flags[::-1].index("--seed") - 1]


def validate_job(specs: Sequence[RunSpec], options: JobOptions) -> None:
    """Reject settings and edits before any run starts."""
    if specs[0].program.command[-1] != str(specs[0].program.script_path):
        raise InputError("--batched cannot run a critic study, which --shadow-alphas asks for")
    script = load_program(specs[0].program)
    validate_source(script)
    try:
        points = [script.parse_args(flags) for flags in dict.fromkeys(map(get_point_flags, specs))]
        if any(args.track for args in points):
            raise InputError("--batched cannot be combined with --track: wandb follows one run per process")
        if len({args.device for args in points}) > 1:
            raise InputError("--batched uses one device, so --vary cannot change --device")
        if options.tf32 and not points[0].device.startswith(("auto", "cuda")):
            raise InputError(f"--tf32 needs a CUDA device, not --device {points[0].device}")
        fingerprints = [trace_settings(script, args).fingerprint for args in points]
        if trace_settings(script, replace(points[0], seed=points[0].seed + 1)).fingerprint != fingerprints[0]:
            raise UnsupportedEditError("the update reads a Python value that differs between the seeds")
    except script.ConfigurationError as error:
        raise InputError(str(error)) from None


def plan_runs(
    script: SacScript, specs: Sequence[RunSpec], stop_event: threading.Event | None = None
) -> list[PlannedRun]:
    """The runs with their graphs, ordered so that equal graphs are adjacent. A run that has none fails alone."""
    traces: dict[SacArgs, AgentTrace] = {}
    runs: dict[str, list[PlannedRun]] = {}
    for spec in specs:
        if stop_event and stop_event.is_set():
            break
        try:
            args = script.parse_args(spec.flags)
            if (settings := replace(args, seed=0, run_dir=None)) not in traces:
                traces[settings] = trace_settings(script, args)
            runs.setdefault(traces[settings].fingerprint, []).append(PlannedRun(spec, traces[settings], args.compile))
        except Exception as error:
            with spec.log_path.open("a", encoding="utf-8") as log:
                write_error(script, error, log)
    return [run for batch in runs.values() for run in batch]


def count_fitting_runs(
    runs: Sequence[PlannedRun], host_bytes: float, device_bytes: float | None, max_run_count: int
) -> int:
    """How many of the first runs fit, but at least one. Without `device_bytes`, the device uses the host's memory."""
    for count, run in enumerate(runs[:max_run_count]):
        host_bytes -= run.host_bytes + (run.device_bytes if device_bytes is None else 0)
        device_bytes = None if device_bytes is None else device_bytes - run.device_bytes
        if min(host_bytes, device_bytes or 0) < 0:
            return max(1, count)
    return min(len(runs), max_run_count)


def create_batches(runs: Sequence[PlannedRun]) -> list[Batch]:
    batches: dict[tuple[str, bool], Batch] = {}
    for run in runs:
        batches.setdefault((run.trace.fingerprint, run.compile), Batch(run.trace, run.compile, [])).specs.append(
            run.spec
        )
    return list(batches.values())


def get_worker_count() -> int:
    core_count = min(joblib.cpu_count(), int(os.environ.get("SLURM_CPUS_PER_TASK", sys.maxsize)))
    return max(1, core_count - 1)  # one core drives the device


def get_host_memory() -> int:
    """The free memory, within a Slurm job's allocation."""
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    megabytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or per_cpu
    return min(get_available_memory(), megabytes * 2**20 or sys.maxsize)


def configure_device(script: SacScript, spec: RunSpec, tf32: bool) -> dict[str, object]:
    """Select and configure the device. Return what config.json records about it."""
    args = script.parse_args(get_point_flags(spec))  # without the saved settings, so a CPU run can move to a GPU
    try:
        device = script.select_device(args.device)
    except script.ConfigurationError as error:
        raise InputError(str(error)) from None
    script.configure_torch(args)
    if is_cuda := device.startswith("cuda"):
        torch.cuda.set_device(torch.device(device).index or 0)
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
    return {"batched": True, "device": device} | ({"tf32": True} if tf32 and is_cuda else {})


class BatchedJob:
    def __init__(self, specs: Sequence[RunSpec], options: JobOptions, stop_event: threading.Event) -> None:
        self.specs, self.options, self.stop_event = specs, options, stop_event
        self.active_names = {spec.name for spec in specs}

    def count_next_cohort(self, runs: Sequence[PlannedRun], device: str) -> int:
        host_bytes = USABLE_FRACTION * get_host_memory() - COORDINATOR_BYTES - WORKER_BYTES * get_worker_count()
        device_bytes = None
        if device.startswith("cuda"):
            torch.cuda.empty_cache()
            device_bytes = USABLE_FRACTION * torch.cuda.mem_get_info()[0]
        return count_fitting_runs(runs, host_bytes, device_bytes, self.options.max_run_count or MAX_RUN_COUNT)

    def train_cohort(self, runs: Sequence[PlannedRun], config: dict[str, object]) -> None:
        with Cohort(str(config["device"]), self.stop_event) as cohort:
            for log_path in sorted(run.spec.log_path for run in runs):  # sorted, so that two jobs cannot deadlock
                if not lock_log(cohort.enter_context(log_path.open("a")), self.stop_event):
                    return
            cohort.start(create_batches(runs), get_worker_count(), config, self.options.drop_buffers)
            while cohort.is_active:
                cohort.poll()

    def execute(self) -> None:
        """Train every run to its end, or until `stop_event` is set, when each writes a checkpoint."""
        script = load_program(self.specs[0].program)
        runs = plan_runs(script, [spec for spec in self.specs if not spec.is_finished], self.stop_event)
        config = configure_device(script, self.specs[0], self.options.tf32)
        while runs and not self.stop_event.is_set():
            self.active_names = {run.spec.name for run in runs}
            run_count = self.count_next_cohort(runs, str(config["device"]))
            self.train_cohort(runs[:run_count], config)
            runs = runs[run_count:]
