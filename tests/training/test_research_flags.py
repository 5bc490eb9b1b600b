"""Schedules, snapshots, tracking, and the flags that name or configure a variant."""

import json
import sys

import pytest
import torch
from support import (
    assert_same_run,
    create_trainer,
    ppo,
    read_episodes,
    read_files,
    read_json,
    read_scalars,
    read_state,
    run_script,
    sac,
    train,
)


def test_alpha_moves_geometrically_and_then_stays(script):
    trainer = create_trainer(script, "--alpha", 1e-4, "--final-alpha", 1e-2, "--alpha-schedule-steps", 128,
                             "--total-timesteps", 192)  # fmt: skip
    for expected in (1e-3, 1e-2, 1e-2):
        train(trainer, 64)
        assert trainer.agent.critic.alpha.item() == pytest.approx(expected)


def test_schedule_is_logged_and_an_extension_keeps_its_length(tmp_path):
    assert run_script(ppo, "--alpha", 1e-4, "--final-alpha", 1e-2, "--run-dir", tmp_path) == 0
    assert run_script(ppo, "--total-timesteps", 192, "--run-dir", tmp_path) == 0
    actual = [value for tag, _, value in read_scalars(tmp_path) if tag == "charts/alpha"]
    assert actual == pytest.approx([1e-3, 1e-2, 1e-2])


def test_schedule_with_equal_ends_equals_the_constant(script, tmp_path):
    assert run_script(script, "--alpha", 0.013, "--run-dir", tmp_path / "constant") == 0
    assert run_script(script, "--alpha", 0.013, "--final-alpha", 0.013, "--run-dir", tmp_path / "schedule") == 0
    assert_same_run(tmp_path / "schedule", tmp_path / "constant")


def test_learning_rate_decays_linearly_per_rollout():
    trainer = create_trainer(ppo, "--anneal-lr", "--learning-rate", 0.004, "--num-envs", 2, "--total-timesteps", 500)
    for expected in (0.004, 0.003, 0.002, 0.001):
        train(trainer, 64)
        assert (trainer.agent.actor_optimizer.lr, trainer.agent.critic.optimizer.lr) == pytest.approx([expected] * 2)
    assert trainer.is_finished


def test_annealed_run_cannot_be_extended(tmp_path, capsys):
    assert run_script(ppo, "--anneal-lr", "--run-dir", tmp_path) == 0
    assert run_script(ppo, "--total-timesteps", 256, "--run-dir", tmp_path) == 2
    assert "--anneal-lr" in capsys.readouterr().err


def test_gradient_steps_count_per_vector_step():
    trainer = create_trainer(sac, "--gradient-steps", 3, "--num-envs", 4, "--total-timesteps", 60)
    assert [len(result.critic_inputs) for result in train(trainer)] == [0] * 10 + [3] * 5
    assert trainer.agent.actor_optimizer.bias_correction1.item() == pytest.approx(1 - 0.9**15)


def test_snapshots_are_taken_at_the_first_step_past_each_multiple(script, tmp_path):
    flags = "--env-id", "toy_tasks:GlobalRng-v0", "--num-envs", 4, *(() if script is sac else ("--num-steps", 16))
    assert run_script(script, *flags, "--run-dir", tmp_path / "plain") == 0
    assert run_script(script, *flags, "--snapshot-frequency", 42, "--run-dir", tmp_path / "run") == 0
    assert read_files(tmp_path / "run/snapshots").keys() == {"44.pt", "84.pt", "128.pt"}
    assert_same_run(tmp_path / "run", tmp_path / "plain")
    first, last, final = (
        script.load_policy(tmp_path / "run" / name)(torch.ones(3).numpy()).tolist()
        for name in ("snapshots/44.pt", "snapshots/128.pt", "policy.pt")
    )
    assert first != last == final


def test_exp_name_enters_the_directory_name_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_script(ppo, "--exp-name", "../wide net") == 0
    (directory,) = (tmp_path / "runs").iterdir()
    assert "__ppo__.._wide_net__alpha0.5__" in directory.name
    assert read_json(directory / "config.json")["exp_name"] == "../wide net"


def test_env_kwargs_reach_the_environment_in_any_key_order(tmp_path):
    flags = "--env-id", "toy_tasks:Clock-v0", "--run-dir", tmp_path
    assert run_script(ppo, *flags, "--env-kwargs", '{"ends_at": 4, "tick": 2}') == 0
    assert run_script(ppo, *flags, "--env-kwargs", '{"tick":2,"ends_at":4}', "--total-timesteps", 192) == 0
    assert [length for _, _, length in read_episodes(tmp_path)] == [4] * 48


def read_wandb_records(path):
    """The records in an offline run's file: 32 KiB blocks of fragments, in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, payload = path.read_bytes(), 7, b""
    while offset + 7 <= len(content):
        if (remainder := -offset % 2**15) < 7:
            offset += remainder
        length, kind = int.from_bytes(content[offset + 4 : offset + 6], "little"), content[offset + 6]
        payload += content[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(payload)
            payload = b""


def test_tracking_records_curves_and_reuses_its_id(tmp_path, monkeypatch):
    import wandb

    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    flags = "--env-id", "toy_tasks:GlobalRng-v0", "--alpha", 0.25
    assert run_script(ppo, *flags, "--run-dir", tmp_path / "plain") == 0
    try:
        assert run_script(ppo, *flags, "--track", "--total-timesteps", 64, "--run-dir", tmp_path / "run") == 0
        assert run_script(ppo, "--total-timesteps", 128, *flags, "--run-dir", tmp_path / "run") == 0
    finally:
        wandb.teardown()
    assert_same_run(tmp_path / "run", tmp_path / "plain")

    paths = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert [path.name for path in paths] == [f"run-{read_json(tmp_path / 'run/config.json')['run_id']}.wandb"] * 2
    records = [record for path in paths for record in read_wandb_records(path)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    returns = [(row["global_step"], row["charts/episodic_return"]) for row in rows if "charts/episodic_return" in row]
    assert returns == [(step, episode_return) for step, episode_return, _ in read_episodes(tmp_path / "run")]
    assert [row["global_step"] for row in rows if "losses/value_loss" in row] == [64, 128]
    items = [item for record in records for item in (*record.config.update, *record.run.config.update)]
    assert ("alpha", "0.25") in {(item.key, item.value_json) for item in items}
    assert read_state(tmp_path / "run")["step"] == 128


def test_tracking_without_wandb_names_the_package(script, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert run_script(script, "--track", "--run-dir", tmp_path / "run") == 2
    assert "pip install wandb" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
