"""The speed of `sweep sac --batched` beside a plain sweep on the same cores, and where its time goes. Needs Linux.

python benchmarks/batched_speed.py                     everything, on the GPU if there is one
python benchmarks/batched_speed.py --parts transport   the workers without updates beside a bare env.step loop
"""

import contextlib
import os
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import gymnasium as gym
import joblib
import numpy as np
import psutil
import torch
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from analysis.sweep.batched import job
from analysis.sweep.batched.cohort import Cohort
from analysis.sweep.batched.device import copy_tensors, create_device_agents
from analysis.sweep.batched.interface import load_program
from analysis.sweep.batched.slots import Request
from analysis.sweep.grid import plan_runs
from analysis.sweep.local import LocalRunner

LEARNING_STARTS = 1000
START_TIMEOUT = 300  # seconds until every run is updating


@dataclass(frozen=True)
class Args:
    parts: tuple[Literal["batched", "plain", "transport"], ...] = ("batched", "plain", "transport")
    env_id: str = "Ant-v4"
    runs: int | None = None
    """runs in the batch (None: 8 for each worker)"""
    device: str = "auto"
    compile: bool = True
    tf32: bool = False
    seconds: float = 12.0
    """the duration of each measurement"""


class NoOpAgents:
    """Skips the update. Its actions are those of an untrained policy, so that the simulator's work is realistic."""

    def __init__(self, shared):
        self.noise, self.action = shared.act_inputs[1].numpy(), shared.action.numpy()

    def start_round(self):
        np.tanh(self.noise, out=self.action)

    def is_round_complete(self):
        return True


def create_no_op_agents(trace, groups, device, compile):
    return [NoOpAgents(shared) for shared in groups]


def format_spread(values, digits=0):
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def plan_grid(args, output_directory, run_count, device):
    (output_directory / "logs").mkdir(parents=True)
    flags = ["--device", device, "--learning-starts", str(LEARNING_STARTS), "--checkpoint-seconds", "1e9"]
    flags += ["--compile" if args.compile else "--no-compile"]
    return plan_runs("sac", [args.env_id], [0.5, 1e-4], range(1, run_count + 1), flags, output_directory)[:run_count]


def count_updates(cohort):
    return sum(group.update_count for group in cohort.groups)


def measure_rate(cohort, seconds):
    start_count, start = count_updates(cohort), time.perf_counter()
    while time.perf_counter() - start < seconds:
        cohort.poll()
    return (count_updates(cohort) - start_count) / (time.perf_counter() - start)


@contextlib.contextmanager
def open_cohort(args, output_directory, run_count, worker_count, device, create_agents):
    """A cohort whose runs are all past their random steps."""
    specs = plan_grid(args, output_directory, run_count, device)
    script = load_program(specs[0].program)
    batches = job.create_batches(job.plan_runs(script, specs))
    config = job.configure_device(script, specs[0], args.tf32)
    with Cohort(config["device"], threading.Event()) as cohort:
        cohort.start(batches, worker_count, config, create_agents=create_agents)
        deadline = time.monotonic() + START_TIMEOUT
        while count_updates(cohort) < 5 * run_count and cohort.is_active and time.monotonic() < deadline:
            cohort.poll()
        yield cohort
        if count_updates(cohort) == 0 or any(Request.END in group.requests for group in cohort.groups):
            raise RuntimeError("some runs failed:\n" + "".join(spec.log_path.read_text() for spec in specs)[-5000:])


def read_cpu_seconds(cohort):
    return sum(sum(psutil.Process(worker.process.pid).cpu_times()[:2]) for worker in cohort.workers)


def print_device_breakdown(agents):
    """Time each stage of one group's round alone. This ruins the runs, which are discarded."""
    shared, is_cuda = agents.shared, agents.completion is not None
    synchronize = torch.cuda.synchronize if is_cuda else lambda: None
    inputs = agents.update_inputs + agents.act_inputs, shared.update_inputs + shared.act_inputs
    outputs = [shared.metrics, shared.action], [agents.update(), agents.act()]
    stages = {
        "copy inputs to the device": lambda: copy_tensors(*inputs),
        "update": agents.update,
        "select actions": agents.act,
        "copy outputs to the host": lambda: copy_tensors(*outputs),
        "whole round": agents.start_round,
    }
    slot_count, repeat_count = len(shared.request), 50 if is_cuda else 3
    print(f"  One round of {slot_count} runs, in µs: total, and the part that blocks the coordinator")
    for name, function in stages.items():
        launch_times, total_times = [], []
        for _ in range(repeat_count):
            synchronize()
            start = time.perf_counter()
            function()
            launch_times.append(time.perf_counter() - start)
            synchronize()
            total_times.append(time.perf_counter() - start)
        total = statistics.median(total_times)
        print(f"    {name:26} {total * 1e6:9,.0f} {statistics.median(launch_times) * 1e6:9,.0f}")
    print(f"  The device alone would allow {slot_count / total:,.0f} steps/s")
    if is_cuda:
        print(f"  Shared memory is pinned: {shared.action.is_pinned()}")
        print(f"  Device memory: {torch.cuda.max_memory_reserved() / 1e9:.1f} GB")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            agents.update()
            synchronize()
        microseconds, counts = Counter(), Counter()
        for event in profiler.events():
            if event.device_type == torch.autograd.DeviceType.CUDA:
                name = event.name[:10] if event.name.startswith("triton") else event.name[:90]
                microseconds[name] += event.time_range.elapsed_us()
                counts[name] += 1
        print(f"  The update's {counts.total()} kernels, by µs:")
        for name, duration in microseconds.most_common(10):
            print(f"    {duration:7,.0f}  {counts[name]:3} × {name}")


def measure_batched(args, output_directory):
    worker_count, start = job.get_worker_count(), time.perf_counter()
    run_count = args.runs or 8 * worker_count
    with open_cohort(args, output_directory, run_count, worker_count, args.device, create_device_agents) as cohort:
        name = torch.cuda.get_device_name() if cohort.device.startswith("cuda") else cohort.device
        print(f"Batched: {run_count} runs, {worker_count} workers, {name}, {'TF32' if args.tf32 else 'float32'}")
        print(f"  Start-up, with compilation and {LEARNING_STARTS} random steps: {time.perf_counter() - start:.0f} s")
        cpu_start = read_cpu_seconds(cohort)
        rates = [measure_rate(cohort, args.seconds / 3) for _ in range(3)]
        busy_cores = (read_cpu_seconds(cohort) - cpu_start) / args.seconds
        print(f"  {format_spread(rates)} steps/s in total")
        step_time = busy_cores / statistics.fmean(rates)
        print(f"  Workers: {busy_cores / worker_count:.0%} busy, {step_time * 1e6:.0f} µs per step")

        device_agents = cohort.agents
        cohort.agents = [NoOpAgents(agents.shared) for agents in device_agents]
        print(f"  The workers alone, without updates, deliver {measure_rate(cohort, args.seconds / 3):,.0f} steps/s")
        print_device_breakdown(device_agents[0])
    return statistics.median(rates)


def measure_plain(args, output_directory):
    specs = plan_grid(args, output_directory, joblib.cpu_count(), "cpu")
    runner, deadline = LocalRunner(specs, len(specs), drop_buffers=False), time.monotonic() + START_TIMEOUT
    runner.start()
    try:
        while min(spec.read_step() for spec in specs) <= LEARNING_STARTS + 1:
            if time.monotonic() > deadline or len(runner.get_active_names()) < len(specs):
                raise RuntimeError("the plain sweep did not start:\n" + specs[0].log_path.read_text())
            time.sleep(0.2)
        start = time.time()
        time.sleep(args.seconds)
    finally:
        runner.stop()
        for future in runner.futures.values():
            future.result(START_TIMEOUT)
    rates = []
    for spec in specs:
        events = EventAccumulator(str(spec.directory)).Reload().Scalars("charts/SPS")
        first, *_, last = events[-max(2, sum(event.wall_time >= start for event in events)) :]
        rates.append((last.step - first.step) / (last.wall_time - first.wall_time))
    print(f"Plain sweep: {len(specs)} runs on the CPU, {sum(rates):,.0f} steps/s in total, {format_spread(rates)} each")
    if any("eager mode" in spec.log_path.read_text() for spec in specs):
        print("  Its update did not compile, so this understates its speed")
    return sum(rates)


def measure_bare_loop(env, rng, seconds):
    actions = np.tanh(rng.standard_normal((1000, *env.action_space.shape), np.float32)) * env.action_space.high
    step_count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        _, _, terminated, truncated, _ = env.step(actions[step_count % len(actions)])
        step_count += 1
        if terminated or truncated:
            env.reset()
    return step_count / (time.perf_counter() - start)


def measure_transport(args, output_directory):
    """The coordinator, one worker and the bare loop take turns on one core."""
    import bivwac_sac_continuous as sac

    cores, rng = os.sched_getaffinity(0), np.random.default_rng(0)
    with open_cohort(args, output_directory, 32, 1, "cpu", create_no_op_agents) as cohort:
        worker = psutil.Process(cohort.workers[0].process.pid)
        for thread_id in [0, *(thread.id for thread in worker.threads())]:
            os.sched_setaffinity(thread_id, [min(cores)])
        with sac.make_env(sac.Args(env_id=args.env_id)) as env:
            env.reset(seed=0)
            rates, bare_rates = [], []
            for _ in range(9):
                rates.append(measure_rate(cohort, args.seconds / 18))
                time.sleep(0.05)  # the worker completes its queued rounds
                bare_rates.append(measure_bare_loop(env, rng, args.seconds / 18))
        os.sched_setaffinity(0, cores)
    print(f"Transport: 32 runs without updates on one core, {format_spread(rates)} steps/s")
    print(f"  A bare env.step loop: {format_spread(bare_rates)} steps/s")
    print(f"  Ratio: {format_spread(np.divide(rates, bare_rates), 2)}")


def main():
    args = tyro.cli(Args, description=__doc__)
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{args.env_id}, torch {torch.__version__}, gymnasium {gym.__version__}, {joblib.cpu_count()} cores")
    parts = {"batched": measure_batched, "plain": measure_plain, "transport": measure_transport}
    with tempfile.TemporaryDirectory() as directory:
        rates = {name: parts[name](args, Path(directory, name)) for name in args.parts}
    if "batched" in rates and "plain" in rates:
        print(f"Batched over plain: {rates['batched'] / rates['plain']:.1f}×")


if __name__ == "__main__":
    main()
