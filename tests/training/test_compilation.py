"""The compiled update against the eager one, on the CPU and on CUDA."""

import time
from dataclasses import replace

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch
from support import (
    TIMEOUT,
    compute_relative_error,
    create_trainer,
    flatten_tensors,
    launch_script,
    ppo,
    read_json,
    sac,
    train,
    trpo,
)

CPU, CUDA = pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.cuda)


def create_compiled_and_eager(script, device, flags):
    """Two trainers with the same data, one step before their first update. The eager one is on the CPU."""
    args = script.parse_args(f"--device {device} {flags}".split())
    compiled = create_trainer(script, args=args)
    eager = create_trainer(script, args=replace(args, device="cpu", compile=False))
    for trainer in (compiled, eager):
        train(trainer, args.learning_starts if script is sac else args.num_steps - 1)
    return compiled, eager


def assert_stayed_compiled(trainer):
    functions = [value for value in vars(trainer).values() if type(value).__name__ == "CompiledFunction"]
    assert functions
    assert [(function.is_first_call, function.eager_reason) for function in functions] == [(False, "")] * len(functions)


def assert_same_gradients(actual_agent, expected_agent, optimizer_count, tolerance=1e-5):
    """Adam's first moments are averages of the gradients."""
    actual, expected = (
        [
            flatten_tensors(getattr(module, f"exp_avg{index}") for index in range(len(module.params)))
            for module in agent.modules()
            if type(module).__name__ == "Adam"
        ]
        for agent in (actual_agent, expected_agent)
    )
    assert len(actual) == len(expected) == optimizer_count
    assert max(map(compute_relative_error, actual, expected)) < tolerance


def get_weights(agent):
    return [flatten_tensors(part.parameters()) for part in (agent.actor, agent.critic)]


def assert_same_change(actual_agent, expected_agent, initial_weights):
    for actual, expected, initial in zip(
        *map(get_weights, (actual_agent, expected_agent)), initial_weights, strict=True
    ):
        assert compute_relative_error(actual - initial, expected - initial) < 1e-2
    actual, expected = actual_agent.critic.correction.cpu(), expected_agent.critic.correction
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("device", [CPU, CUDA])
@pytest.mark.parametrize("flags", ["--alpha 0.5", "--alpha 1e-4 --correction"])
def test_sac_matches_eager(device, flags):
    compiled, eager = create_compiled_and_eager(sac, device, f"--env-id Hopper-v4 --learning-starts 1000 {flags}")
    initial_weights = get_weights(eager.agent)
    actual, expected = compiled.step(), eager.step()
    # CUDA and the CPU round independently, and SAC's float32 gradient can differ from float64's by 1e-5.
    assert_same_gradients(compiled.agent, eager.agent, optimizer_count=3, tolerance=1e-4 if device == "cuda" else 1e-5)
    train(compiled, 19)
    train(eager, 19)
    # Compared after later updates, which must not overwrite these outputs.
    torch.testing.assert_close(actual[1:], expected[1:], rtol=1e-4, atol=1e-4, check_device=False)
    assert_same_change(compiled.agent, eager.agent, initial_weights)
    assert_stayed_compiled(compiled)


@pytest.mark.parametrize("device", [CPU, CUDA])
@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (ppo, "--env-id Hopper-v4 --preset paper --alpha 0 --correction"),
        (ppo, "--env-id Pendulum-v1 --num-steps 100 --num-envs 2"),  # the other network, and a short last minibatch
        (trpo, "--env-id Hopper-v4 --alpha 0 --correction --cg-steps 5"),
    ],
)
def test_on_policy_matches_eager(device, script, flags):
    compiled, eager = create_compiled_and_eager(script, device, flags)
    initial_weights = get_weights(eager.agent)
    eager.step_and_store(np.zeros((eager.args.num_envs, eager.action_dim), np.float32))
    batch, minibatches = eager.rollout.pop_batch("cpu"), eager.sample_minibatches()
    for selected in (minibatches[:1], minibatches):
        compiled.learn(script.Batch(*(column.to(device) for column in batch)), [i.to(device) for i in selected])
        eager.learn(batch, selected)
        if len(selected) == 1:
            assert_same_gradients(compiled.agent, eager.agent, optimizer_count=2 if script is ppo else 1)
    assert_same_change(compiled.agent, eager.agent, initial_weights)
    assert_stayed_compiled(compiled)


@pytest.mark.slow
def test_schedules_and_a_new_alpha_or_seed_compile_nothing(script):
    from torch._dynamo.utils import counters

    train(create_trainer(script, "--compile"))
    torch.compiler.reset()  # as in a new process
    counters.clear()
    flags = "--alpha", 0.123, "--final-alpha", 0.3, "--seed", 77, *(["--anneal-lr"] if script is ppo else [])
    trainer = create_trainer(script, "--compile", *flags, "--total-timesteps", 256)
    train(trainer, 64)
    assert counters["inductor"]["fxgraph_cache_hit"] > counters["inductor"]["fxgraph_cache_miss"] == 0
    with torch.compiler.set_stance("fail_on_recompile"):
        train(trainer)
    assert_stayed_compiled(trainer)


def test_matmuls_keep_float32_accuracy():
    sac.configure_torch(sac.Args())
    a, b = torch.randn(2, 256, 256)
    assert compute_relative_error(a @ b, a.double() @ b.double()) < 1e-6  # bfloat16 would give 2e-3


def test_simulator_runs_without_its_profiler_and_to_the_same_bits():
    def play_episode(env):
        env.reset(seed=0)
        observations = [env.step(action)[0] for action in np.random.default_rng(0).uniform(-1, 1, (50, 8))]
        return np.array(observations), env.unwrapped.data.timer[mujoco.mjtTimer.mjTIMER_STEP].duration

    mujoco.set_mjcb_time(time.perf_counter)
    expected, profiled_seconds = play_episode(gym.make("Ant-v5"))
    actual, unprofiled_seconds = play_episode(sac.make_env(sac.Args("Ant-v5")))
    assert profiled_seconds > unprofiled_seconds == 0
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
def test_training_continues_without_a_compiler(tmp_path):
    env = {"CXX": str(tmp_path / "no-compiler"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    process = launch_script(sac, "--compile", "--run-dir", tmp_path / "run", env=env)
    output = process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == 0
    (notice,) = (line for line in output.splitlines() if "eager mode" in line)
    assert "compiler" in notice
    assert "Traceback" not in output
    assert read_json(tmp_path / "run/progress.json")["finished"]
