"""Flags, presets, and input that is rejected."""

import json
from dataclasses import fields

import pytest
from support import (
    create_trainer,
    ppo,
    read_json,
    run_script,
    sac,
    train,
)

INVALID_VALUES = {float: ["nan", "inf", "-99"], int: ["-1"], float | None: ["nan", "-1"], int | None: ["0", "-1"]}


def assert_rejected(script, capsys, tmp_path, arguments, cause):
    assert run_script(script, *arguments.split(), "--run-dir", tmp_path / "run") == 2
    message = capsys.readouterr().err
    assert cause in message
    assert len(message.splitlines()) == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--alpha 1", "--alpha"),
        ("--alpha -0.1", "--alpha"),
        ("--alpha 0.999999999", "--alpha"),  # 1 in float32
        ("--gamma 1.1", "--gamma"),
        ("--env-id Nowhere-v0", "Nowhere"),
        ("--env-id no_such_module:Ant-v4", "no_such_module"),
        ("--env-id Ant-v3", "Ant-v3"),
        ("--env-id CartPole-v1", "Discrete"),
        ("--env-id toy_tasks:Integer-v0", "Discrete"),
        ("--env-id toy_tasks:Image-v0", "image"),
        ("--env-id toy_tasks:NestedImage-v0", "image"),
        ("--device cuda:99", "--device cuda:99"),
        ("--device meta", "--device meta"),
        ("--env-id a:b:c", "--env-id"),
        ("--env-kwargs [1]", "JSON object"),
        ("--env-kwargs {a:1}", "JSON object"),
        ('--env-kwargs {"unknown":1}', "unknown"),
        ("--alpha 0 --final-alpha 0.1", "geometric"),
        ("--alpha 0.1 --final-alpha 0", "geometric"),
        ("--alpha-schedule-steps 10", "--final-alpha"),
        ("--num-envs 4 --snapshot-frequency 3", "--num-envs"),
        ("--device gpu", "--device gpu"),
    ],
)
def test_bad_input_is_rejected_by_name(script, capsys, tmp_path, arguments, cause):
    assert_rejected(script, capsys, tmp_path, arguments, cause)


def test_every_number_has_a_range(script, capsys, tmp_path):
    for field in fields(script.Args):
        flag = "--" + field.name.replace("_", "-")
        for value in INVALID_VALUES.get(field.type, []):
            assert_rejected(script, capsys, tmp_path, f"{flag} {value}", flag)


def test_a_batch_of_one_is_rejected(script, capsys, tmp_path):
    for flag in ["--batch-size"] if script is sac else ["--minibatch-size", "--num-steps"]:
        assert_rejected(script, capsys, tmp_path, f"{flag} 1", "variance")


def test_a_run_larger_than_memory_is_rejected(capsys, tmp_path):
    arguments = "--env-id Humanoid-v4 --buffer-size 1000000000 --total-timesteps 1000000000"
    assert_rejected(sac, capsys, tmp_path, arguments, "--buffer-size")


def test_a_learned_temperature_cannot_start_at_zero(capsys, tmp_path):
    assert_rejected(sac, capsys, tmp_path, "--ent-coef 0", "--no-autotune")


def test_a_flag_wins_over_the_preset_also_at_the_general_default(tmp_path):
    assert sac.parse_args(["--env-id", "Humanoid-v5"]).total_timesteps == 2_000_000
    assert sac.parse_args(["--env-id", "Humanoid-v4", "--total-timesteps", "1000000"]).total_timesteps == 1_000_000
    assert sac.parse_args(["--env-id", "HumanoidStandup-v4"]).total_timesteps == 1_000_000
    ppo.main(
        f"--env-id Hopper-v5 --preset paper --gamma 0.99 --total-timesteps 1 --no-compile --run-dir {tmp_path}".split()
    )
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["gamma"], config["gae_lambda"], config["num_steps"], config["hidden_size"]) == (0.99, 0.99, 512, 256)


def test_the_reward_normaliser_has_the_runs_gamma():
    trainer = create_trainer(ppo, "--env-id", "Hopper-v5", "--gamma", 0.99)
    trainer.step()
    first = trainer.envs[0].episode_return
    trainer.step()
    assert trainer.discounted_returns[0] == pytest.approx(
        0.99 * first + trainer.envs[0].episode_return - first, rel=1e-12
    )


@pytest.mark.parametrize("version", ["v4", "v5"])
@pytest.mark.parametrize("env_name", ["Ant", "HalfCheetah", "Hopper", "Humanoid", "Walker2d"])
def test_the_papers_environments_train(script, env_name, version):
    *_, last = train(create_trainer(script, "--env-id", f"{env_name}-{version}", "--total-timesteps", 64))
    assert last.metrics["critic/residual_variance"] > 0
    assert all(value.isfinite() for value in last.metrics.values())


@pytest.mark.parametrize(
    ("preset", "hopper_gamma", "cheetah_gamma"), [("auto", 0.99, 0.98), ("paper", 0.999, 0.98), ("none", 0.99, 0.99)]
)
def test_preset_selects_the_settings(preset, hopper_gamma, cheetah_gamma):
    assert ppo.parse_args(["--env-id", "Hopper-v4", "--preset", preset]).gamma == hopper_gamma
    assert ppo.parse_args(["--env-id", "HalfCheetah-v5", "--preset", preset]).gamma == cheetah_gamma


def test_resume_keeps_the_saved_preset(tmp_path, capsys):
    flags = "--env-id", "Hopper-v4", "--run-dir", tmp_path
    assert run_script(ppo, *flags, "--preset", "paper") == 0
    assert run_script(ppo, *flags, "--preset", "none", "--total-timesteps", 192) == 2
    assert "--preset mismatch" in capsys.readouterr().err
    assert run_script(ppo, *flags, "--total-timesteps", 192) == 0
    assert read_json(tmp_path / "config.json")["gamma"] == 0.999


def test_auto_device_needs_a_working_kernel(monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr(sac, "AUTO_DEVICE", "cuda:99")
    assert sac.select_device("auto") == "cpu"
    assert "cannot run a kernel" in capsys.readouterr().err
