"""Time the critic study on an idle machine: python benchmarks/critic_speed.py {rollouts,shadows,memory}

rollouts: Monte-Carlo steps per second on one core, against a bare `env.unwrapped.step` loop.
shadows: the time of a training step with shadows, against the plain script's.
memory: the memory of a study with the largest budget, while it measures.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import critic_compare
from critic_compare import ROLLOUT_ENV_COUNT, CriticStudy, Simulator


class ActionRecorder(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.actions = []

    def step(self, action):
        self.actions.append(action)
        return self.env.step(action)


def format_spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


@contextlib.contextmanager
def open_study(algorithm, env_id, *flags):
    script = critic_compare.import_script(algorithm)
    args, settings = critic_compare.parse_args(script, ["--env-id", env_id, "--device", "cpu", *map(str, flags)])
    with script.open_trainer(args) as trainer:
        yield CriticStudy(script, trainer, settings)


def time_bare_loop(simulator, starts, horizon):
    """The seconds of the same rollouts when their actions are known, counting only `step`."""
    envs, rng, seconds = simulator.envs, np.random.default_rng(0), 0.0
    simulator.envs = recorders = [ActionRecorder(env) for env in envs]
    simulator.run_rollouts(starts, horizon, rng)
    simulator.envs, step = envs, envs[0].unwrapped.step
    for start, recorder in zip(starts, recorders, strict=True):
        critic_compare.restore_env_state(envs[0], start["simulator"], rng)
        started_at = time.perf_counter()
        for action in recorder.actions:
            step(action)
        seconds += time.perf_counter() - started_at
    return seconds


def benchmark_rollouts(options):
    """The policies are untrained. On Hopper they fall within a few steps, which is the worst case."""
    for algorithm, env_id in [(name, env_id) for name in ("sac", "ppo") for env_id in ("Hopper-v4", "Ant-v4")]:
        with open_study(algorithm, env_id, "--no-compile") as study, contextlib.ExitStack() as stack:
            script, trainer, horizon, probes = study.script, study.trainer, study.settings.horizon, []
            for _ in range(500):
                env = trainer.envs[0]
                probes.append({"simulator": critic_compare.save_env_state(env.env), "obs": env.obs})
                trainer.step()
            open_env = critic_compare.open_rollout_env
            envs = [stack.enter_context(open_env(script, trainer.args)) for _ in range(ROLLOUT_ENV_COUNT)]
            simulator = Simulator(script, trainer.args, envs, check_cancelled=lambda: None)
            simulator.load_snapshot(study.adapter.snapshot_policy())

            rng, rates, ratios, lengths = np.random.default_rng(0), [], [], []
            for _ in range(options.repeats):
                step_count = seconds = bare_seconds = 0
                while step_count < options.steps:
                    starts = [probes[index] for index in rng.integers(len(probes), size=ROLLOUT_ENV_COUNT)]
                    started_at = time.perf_counter()
                    _, length = simulator.run_rollouts(starts, horizon, np.random.default_rng(0))
                    seconds += time.perf_counter() - started_at
                    bare_seconds += time_bare_loop(simulator, starts, horizon)
                    step_count += length.sum()
                    lengths.append(length.mean())
                rates.append(step_count / seconds)
                ratios.append(bare_seconds / seconds)
            summary = f"{np.mean(lengths):.0f} steps per rollout, {statistics.median(rates):,.0f} steps/s"
            print(f"{algorithm} {env_id}: {summary}, {format_spread(ratios)} of the bare loop's rate", flush=True)


def time_training(study, step_count, shadows, executor):
    shadow_trainer = study.shadow_trainer
    shadow_trainer.shadows, shadow_trainer.executor = shadows, executor
    started_at = time.perf_counter()
    for _ in range(step_count):
        if (critic_inputs := study.trainer.step().critic_inputs) and shadows:
            shadow_trainer.train(critic_inputs)
    shadow_trainer.join()
    return time.perf_counter() - started_at


def benchmark_shadows(options):
    core_count, alphas = critic_compare.count_cores(), [0.5, *(10.0**-exponent for exponent in range(1, 8))]
    cases = [("sac", "Hopper-v4", 60, ["--learning-starts", 30]), ("ppo", "Ant-v4", 2048, [])]
    for algorithm, env_id, step_count, flags in cases:
        executor = ThreadPoolExecutor(core_count, "shadow", critic_compare.configure_thread, (1,))
        with executor, open_study(algorithm, env_id, *flags, "--shadow-alphas", *alphas) as study:
            shadows, executors = study.shadow_trainer.shadows, [None, executor] if algorithm == "sac" else [None]
            time_training(study, step_count, shadows, None)  # compiles
            setups = [([], None)] + [(shadows[:count], each) for each in executors for count in (1, 8)]
            repeats = [[time_training(study, step_count, *setup) for setup in setups] for _ in range(options.repeats)]
        plain_seconds, *study_seconds = np.transpose(repeats)
        print(
            f"{algorithm} {env_id}: the plain script takes {np.median(plain_seconds) / step_count * 1e3:.2f} ms a step"
        )
        for (used_shadows, used_executor), seconds in zip(setups[1:], study_seconds, strict=True):
            label = f"{len(used_shadows)} shadows, {core_count if used_executor else 1} cores"
            print(f"  {label}: {format_spread(seconds / plain_seconds)} times that", flush=True)


def benchmark_memory(options):
    flags = "ppo --env-id Hopper-v4 --total-timesteps 10000 --num-steps 10000 --update-epochs 1 --no-compile"
    flags += " --states 10000 --rollouts 1000000 --workers 1"
    with tempfile.TemporaryDirectory() as directory:
        process = psutil.Popen([sys.executable, critic_compare.__file__, *flags.split(), "--run-dir", directory])
        try:
            for _ in range(options.repeats):
                time.sleep(20)
                sizes = [each.memory_full_info().pss / 1e6 for each in (process, *process.children(recursive=True))]
                print(f"\nPSS: {sizes[0]:.0f} MB in the main process, {sum(sizes):.0f} MB in all", flush=True)
        finally:
            process.terminate()
            process.wait(timeout=600)


if __name__ == "__main__":
    benchmarks = {"rollouts": benchmark_rollouts, "shadows": benchmark_shadows, "memory": benchmark_memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--steps", type=int, default=3000, help="Monte-Carlo steps in each repeat")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    benchmarks[options.benchmark](options)
