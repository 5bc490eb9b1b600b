"""The critic study as a command: its flags, its measurements and its files."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from study_support import (
    GRADIENT_FLAGS,
    assert_same_study,
    assert_same_training,
    build_study_flags,
    get_column,
    get_gradient_flags,
    read_rows,
    run_plain,
    run_study,
)
from support import ROOT, TIMEOUT, ppo, read_files, read_json, read_scalars, read_state, run_main, sac, trpo
from toy_tasks import NeedsClose

import critic_compare


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (sac, "--no-correction"),
        (sac, "--correction --num-envs 4 --gradient-steps 3"),
        (ppo, "--no-correction --minibatch-size 20"),
        (ppo, "--correction --num-envs 4 --num-steps 16 --anneal-lr"),
        (trpo, "--correction --minibatch-size 20"),
    ],
)
def test_shadow_with_main_alpha_equals_main_critic(script, flags, tmp_path):
    assert run_study(script, *flags.split(), "--shadow-alphas", 0.1, 0, "--run-dir", tmp_path) == 0
    state = read_state(tmp_path)
    main = {key.removeprefix("critic."): value for key, value in state["agent"].items() if key.startswith("critic.")}
    is_equal = [all(torch.equal(main[key], state["shadows"][f"{index}.{key}"]) for key in main) for index in range(3)]
    assert is_equal == [False, True, False]

    rows = read_rows(tmp_path / "critics.csv")
    labels = [("main", "0.1"), ("shadow", "0.0"), ("shadow", "0.1"), ("shadow", "0.5")]
    expected = [(step, *label) for step in ("64", "128") for label in labels]
    assert [(row["step"], row["role"], row["alpha"]) for row in rows] == expected
    for measurement in (rows[:4], rows[4:]):
        assert measurement[0] | {"role": "shadow"} == measurement[2]
        assert len({row["mse"] for row in measurement}) == 3
    for name in ("delta_mse", "delta_bias", "delta_variance"):
        assert get_column(rows, name, alpha="0.5").tolist() == [0, 0]
        assert get_column(rows, name, alpha="0.0").all()


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (sac, "--env-id Hopper-v4 --correction"),
        (sac, "--env-id critic_tasks:GlobalNoise-v0 --num-envs 3 --snapshot-frequency 64"),
        (ppo, "--env-id critic_tasks:GlobalNoise-v0 --correction"),
        (ppo, "--env-id critic_tasks:LegacyNoise-v0 --exp-name variant --preset none"),
        (trpo, "--env-id toy_tasks:Nested-v0"),
        (trpo, "--env-id toy_tasks:Matrix-v0 --num-envs 2"),
    ],
)
def test_study_trains_like_plain_script(script, flags, tmp_path):
    assert run_plain(script, *flags.split(), "--run-dir", tmp_path / "plain") == 0
    assert run_study(script, *flags.split(), *get_gradient_flags(script), "--run-dir", tmp_path / "study") == 0
    assert_same_training(tmp_path / "study", tmp_path / "plain")
    assert get_column(read_rows(tmp_path / "study/critics.csv"), "true_value_se").all()


@pytest.mark.parametrize("num_envs", [1, 4])
def test_each_state_has_its_own_true_value_and_target(script, num_envs, tmp_path):
    """Countdown starts 9 steps from termination and is truncated after 6, so 9 - t % 6 remain at its step t."""
    flags = ["--env-id", "critic_tasks:Countdown-v0", "--env-kwargs", '{"reward": 2.0}', "--num-envs", num_envs]
    if script is sac:
        flags += ["--ent-coef", 0, "--no-autotune", "--buffer-size", 10, "--learning-starts", 999]
    else:
        flags += ["--no-norm-reward", "--num-steps", 64 // num_envs]
    assert run_study(script, *flags, "--states", 20, "--run-dir", tmp_path) == 0
    values, critics = read_rows(tmp_path / "values.csv"), read_rows(tmp_path / "critics.csv")
    step, state_step = get_column(values, "step"), get_column(values, "state_step")
    assert len(values) == len(critics) * 20
    assert ((step - 64 <= state_step) & (state_step < step)).all()
    assert set(state_step % num_envs) == set(range(num_envs))
    remaining = 9 - state_step // num_envs % 6
    np.testing.assert_allclose(get_column(values, "true_value"), 2 * (1 - 0.8**remaining) / 0.2)
    np.testing.assert_allclose(get_column(values, "true_value_se"), 0, atol=1e-12)
    prediction = get_column(values, "prediction").reshape(-1, 20)
    for name, prefix in (("true_value", ""), ("target", "target_")):
        residual = prediction - get_column(values, name).reshape(-1, 20)
        np.testing.assert_allclose(get_column(critics, f"{prefix}mse"), np.square(residual).mean(1))
        np.testing.assert_allclose(get_column(critics, f"{prefix}bias"), residual.mean(1))


def test_on_policy_measures_training_targets_and_corrected_values(on_policy, tmp_path, monkeypatch):
    calls, estimate_advantage = [], on_policy.Critic.estimate_advantage

    def record_call(critic, batch):
        advantage, target = estimate_advantage(critic, batch)
        if critic.training:
            calls.append((critic, batch, target))
        return advantage, target

    monkeypatch.setattr(on_policy.Critic, "estimate_advantage", record_call)
    flags = "--correction --states 64 --shadow-alphas --num-envs 2 --num-steps 32 --total-timesteps 64"
    assert run_study(on_policy, *flags.split(), "--run-dir", tmp_path) == 0
    rows = read_rows(tmp_path / "values.csv")
    assert abs(calls[0][0].correction) > 0.5
    for role, (critic, batch, target) in zip(("main", "shadow"), calls, strict=True):
        np.testing.assert_array_equal(get_column(rows, "target", role=role), target.flatten())
        expected = (critic(batch.obs[-1]) + critic.correction).detach()  # one more step barely moves the normaliser
        np.testing.assert_allclose(get_column(rows, "prediction", role=role)[-2:], expected, atol=0.1)


def test_sac_measures_lower_twin_against_soft_target(tmp_path):
    flags = "--learning-starts 999 --ent-coef 0.5 --states 64 --shadow-alphas --num-envs 2 --measurements 1"
    flags += " --total-timesteps 64 --horizon 1"
    args, settings = critic_compare.parse_args(sac, build_study_flags(sac, *flags.split(), "--run-dir", tmp_path))
    with sac.open_trainer(args) as trainer:
        critic, actor = trainer.agent.critic, trainer.agent.actor
        with torch.no_grad():
            for net, constant in zip([*critic.nets, *critic.target_nets, actor.net], (5, 3, 10, 20, -3), strict=True):
                net[-1].weight.zero_()
                net[-1].bias.fill_(constant)
            actor.net[-1].bias[0] = 0  # the action is about N(0, e⁻³), where tanh is the identity
        sac.run_training_loop(trainer, [critic_compare.CriticStudy(sac, trainer, settings)])
    rows, batch = read_rows(tmp_path / "values.csv")[:64], trainer.buffer.get_batch(np.arange(64), "cpu")
    target, terminated = get_column(rows, "target"), batch.terminated.numpy() == 1
    assert (get_column(rows, "prediction") == 3).all()
    assert 0 < terminated.sum() < 32
    np.testing.assert_array_equal(target[terminated], batch.reward[terminated])
    bonus = (target - batch.reward.numpy())[~terminated] / 0.8 - 10
    assert bonus.mean() == pytest.approx(0.5 * (0.5 * np.log(2 * np.pi * np.e) - 3), abs=0.15)
    np.testing.assert_allclose(get_column(rows, "true_value"), batch.reward, atol=1e-6)  # the stored state and action


def test_scheduled_critic_is_not_the_reference(tmp_path):
    assert run_study(ppo, "--alpha", 0.5, "--final-alpha", 0.001, "--shadow-alphas", "--run-dir", tmp_path) == 0
    state, rows = read_state(tmp_path), read_rows(tmp_path / "critics.csv")
    assert state["agent"]["critic.alpha"] == pytest.approx(0.001)
    assert state["shadows"]["0.alpha"] == 0.5
    assert get_column(rows, "delta_mse", role="shadow").tolist() == [0, 0]
    assert get_column(rows, "delta_mse", role="main").all()


def test_files_and_summary(tmp_path, capsys):
    flags = [*GRADIENT_FLAGS, "--alpha", 0.5, "--measurements", 10, "--total-timesteps", 150, "--run-dir", tmp_path]
    assert run_study(ppo, *flags) == 0
    summary = capsys.readouterr().out.split("The critics against")[1]
    rows, gradients = read_rows(tmp_path / "critics.csv"), read_rows(tmp_path / "gradients.csv")
    assert get_column(rows, "step", role="main").tolist() == [64, 128, 192]  # at most one for each rollout
    assert f"{get_column(rows, 'mse')[-1]:.4g}" in summary
    assert f"{get_column(gradients, 'cosine')[-1]:.4g}" in summary
    labels = [("main", "0.5"), ("shadow", "0.0"), ("shadow", "0.0001"), ("shadow", "0.01"), ("none", "")]
    expected = [(size, *label) for size in ("20", "40") for label in labels] * 3
    assert [(row["batch_size"], row["role"], row["alpha"]) for row in gradients] == expected
    settings = read_json(tmp_path / "config.json")["study"]
    assert (settings["shadow_alphas"], settings["horizon"]) == ([0, 1e-4, 0.01], 31)  # 0.8³¹ < 0.001 < 0.8³⁰
    assert [step for tag, step, _ in read_scalars(tmp_path) if tag == "study_mse/shadow_alpha0.01"] == [64, 128, 192]

    files = read_files(tmp_path)
    assert run_study(ppo, *flags) == 0
    assert capsys.readouterr().out.endswith(summary)
    assert read_files(tmp_path) == files


@pytest.mark.learning
def test_tracking_records_the_measurements(tmp_path):
    assert run_study(ppo, "--track", "--run-dir", tmp_path) == 0
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"study_mse/shadow_alpha0.5" in record.read_bytes()


def test_step_budget_sets_rollout_count(tmp_path):
    flags = ["--env-id", "Pendulum-v1", "--horizon", 10, "--steps-per-state", 95, "--run-dir", tmp_path]
    assert run_study(ppo, *flags) == 0
    assert {(row["rollouts"], row["rollout_length"]) for row in read_rows(tmp_path / "critics.csv")} == {("10", "10.0")}


@pytest.mark.parametrize("env_id", ["Hopper-v5", "critic_tasks:GlobalNoise-v0"])
@pytest.mark.slow
def test_results_do_not_depend_on_worker_count(env_id, tmp_path):
    for count in (1, 3):
        flags = ["--env-id", env_id, "--rollouts", 19, "--workers", count, "--run-dir", tmp_path / str(count)]
        assert run_study(ppo, *GRADIENT_FLAGS, *flags) == 0
    assert_same_study(tmp_path / "1", tmp_path / "3")


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        (ppo, "--env-id critic_tasks:HiddenState-v0", "cannot restore a state of critic_tasks:HiddenState-v0"),
        (sac, "--env-id toy_tasks:Unrepeatable-v0", "cannot restore"),
        (sac, "--env-id toy_tasks:Unbounded-v0", "unbounded"),
        (sac, "--env-id toy_tasks:OldReset-v0", "Gymnasium API"),
        (ppo, "--env-id toy_tasks:OldStep-v0", "Gymnasium API"),
        (trpo, "--env-id toy_tasks:SeedlessReset-v0", "Gymnasium API"),
        (ppo, "--env-id toy_tasks:WrongShape-v0", "(3,), but declares (5,)"),
        (ppo, "--env-id CartPole-v1", "Discrete"),
        (sac, "--shadow-alphas 0 1", "--shadow-alphas must be in [0, 1)"),
        (sac, "--shadow-alphas nan", "--shadow-alphas must be"),
        (sac, "--alpha 1", "--alpha must be"),
        (sac, "--gradients", "for PPO and TRPO"),
        (sac, "--num-envs 4 --buffer-size 3", "--buffer-size must be at least --num-envs"),
        (ppo, "--gradient-batches 5", "without --gradients"),
        (ppo, "--gradients --gradient-batches 1", "--gradient-batches must be"),
        (ppo, "--gradients --gradient-batch-sizes", "at least one size"),
        (ppo, "--gamma 1", "needs a --horizon"),
        (ppo, "--horizon 0", "--horizon must be"),
        (ppo, "--states 1", "--states must be"),
        (ppo, "--rollouts 1", "--rollouts must be"),
        (ppo, "--measurements 0", "--measurements must be"),
        (ppo, "--workers 0", "--workers must be"),
        (ppo, "--tau 0.1", "--tau"),
    ],
)
def test_invalid_input_is_rejected_before_any_work(script, flags, message, tmp_path, capsys):
    assert run_study(script, *flags.split(), "--run-dir", tmp_path / "run") == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
    assert NeedsClose.open_count == 0


@pytest.mark.parametrize("argv", [[], ["dqn"], ["--env-id", "Ant-v4"]])
def test_first_argument_must_be_an_algorithm(argv, capsys):
    assert run_main(critic_compare.main, argv) == 2
    assert "sac, ppo, trpo" in capsys.readouterr().err


def test_flags_presets_and_help(capsys):
    flags = "--shadow-alphas 0.2 0 0.2 --env-id Hopper-v5 --preset paper --states=7 --alpha 0.3"
    args, settings = critic_compare.parse_args(ppo, flags.split())
    assert (args.gamma, args.alpha, settings.states) == (0.999, 0.3, 7)
    assert (settings.shadow_alphas, settings.horizon, settings.rollouts) == ((0, 0.2, 0.5), 6905, 8)
    assert critic_compare.parse_args(sac, [])[1].shadow_alphas == (0, 0.01, 0.5)
    assert run_main(critic_compare.main, ["sac", "--help"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("--learning-starts", "--shadow-alphas", "Monte-Carlo"))


@pytest.mark.slow
def test_study_runs_without_mujoco_or_analysis(tmp_path):
    (tmp_path / "mujoco.py").write_text("raise ImportError('mujoco is not installed')")
    (tmp_path / "analysis.py").write_text("raise ImportError('analysis is not installed')")
    for name in ("critic_compare.py", "bivwac_ppo_continuous.py"):
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    flags = build_study_flags(ppo, "--env-id", "Pendulum-v1", "--run-dir", "run")
    command = [sys.executable, "critic_compare.py", "ppo", *flags]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT)
    assert (result.returncode, result.stderr) == (0, "")
    assert read_json(tmp_path / "run/progress.json") == {"step": 128, "finished": True}
