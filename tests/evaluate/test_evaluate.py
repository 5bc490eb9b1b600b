"""Evaluation and video of one policy."""

import ctypes.util
import math
import os
import re
import shutil

import imageio.v2 as imageio
import pytest
import torch
from command_support import ECHO, LOSS_EDIT, SILU_EDIT, launch_command, run_command, write_edited_script
from support import ROOT, TIMEOUT, run_script, sac
from toy_tasks import NeedsClose

from analysis.evaluate import episodes, video
from analysis.scripts import load_script


@pytest.fixture(autouse=True)
def keep_environment_variables(monkeypatch):
    monkeypatch.setattr(video, "configure_renderer", lambda: None)


def save_policy(directory, script=sac, env_id=ECHO, flags=(), fill=None):
    """Write an untrained policy.pt, alone in `directory`. `fill` overwrites the actor's parameters."""
    with script.open_trainer(create_args(script, env_id, flags)) as trainer:
        for name, value in (fill or {}).items():
            trainer.agent.actor.state_dict()[name].copy_(torch.tensor(value))
        script.save_policy(trainer, script.RunDirectory(trainer).config, directory / "policy.pt")
    return directory


def create_args(script, env_id, flags):
    return script.parse_args(["--env-id", env_id, "--hidden-size", "4", "--no-compile", "--device", "cpu", *flags])


def edit_policy(directory, actor=(), **config):
    """Change a policy.pt. Its reference action no longer applies, so it is removed."""
    saved = torch.load(directory / "policy.pt")
    saved["config"] |= config
    for name, value in dict(actor).items():
        saved["actor"][name].fill_(value)
    if actor:
        del saved["reference"], saved["is_flat"]
    torch.save(saved, directory / "policy.pt")


def measure_return(capsys, *arguments):
    assert run_command("evaluate", *arguments) == 0
    return [float(number) for number in re.search(r"return (\S+) ± (\S+)", capsys.readouterr().out).groups()]


def test_sac_actions_are_rescaled_and_env_kwargs_applied(tmp_path, capsys):
    # tanh gives 0.5, which is 5 in [2, 6], for ten steps with rewards scaled by 3.
    fill = {"net.4.weight": 0, "net.4.bias": [math.atanh(0.5), 0]}
    save_policy(tmp_path, flags=["--env-kwargs", '{"scale": 3}'], fill=fill)
    assert measure_return(capsys, tmp_path, "--deterministic") == [150, 0]
    sampled = measure_return(capsys, tmp_path)
    assert sampled[1] > 0
    assert measure_return(capsys, tmp_path) == sampled != measure_return(capsys, tmp_path, "--seed", 1)


@pytest.mark.parametrize(("flag", "expected"), [("--no-rescale-actions", 30), ("--rescale-actions", 60)])
def test_saved_normalizer_and_action_scaling_are_applied(tmp_path, capsys, on_policy, flag, expected):
    # Observations near 100 are normalised to -10, so the hidden units give -1 and the output is 3. Unnormalised, it
    # would be 11. Rescaled, 3 lies beyond the upper bound of 6.
    fill = {"net.0.weight": 10, "net.2.weight": 10, "net.4.weight": 1, "net.0.bias": 0, "net.2.bias": 0}
    save_policy(tmp_path, on_policy, flags=[flag], fill=fill | {"net.4.bias": 7})
    edit_policy(tmp_path, {"obs_mean": 200, "obs_var": 1})
    assert measure_return(capsys, tmp_path, "--deterministic", "--episodes", 2) == [expected, 0]


def test_environment_without_time_limit_is_truncated(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(episodes, "DEFAULT_TIME_LIMIT", 7)
    save_policy(tmp_path, env_id="analysis_envs:Endless-v0", fill={"net.4.weight": 0, "net.4.bias": 0})
    assert measure_return(capsys, tmp_path, "--deterministic") == [28, 0]


@pytest.mark.parametrize("name", ["LegacyRng", "GlobalRng", "NeedsClose", "Nested", "Matrix"])
def test_one_seed_gives_one_result_and_environments_are_closed(tmp_path, capsys, name):
    save_policy(tmp_path, env_id=f"toy_tasks:{name}-v0")
    first, second, other = (measure_return(capsys, tmp_path, "--episodes", 2, "--seed", seed) for seed in (1, 1, 2))
    assert first == second != other
    assert NeedsClose.open_count == 0


def test_environment_exception_keeps_its_traceback(tmp_path):
    save_policy(tmp_path, env_id="toy_tasks:Raising-v0")
    with pytest.raises(RuntimeError) as raised:
        run_command("evaluate", tmp_path, "--episodes", 60)
    assert isinstance(raised.value.__cause__, ConnectionError)
    assert NeedsClose.open_count == 0


@pytest.mark.parametrize(
    ("env_id", "cause"),
    [
        ("toy_tasks:OldReset-v0", "Gymnasium API"),
        ("toy_tasks:OldStep-v0", "Gymnasium API"),
        ("toy_tasks:SeedlessReset-v0", "Gymnasium API"),
        ("toy_tasks:WrongShape-v0", "(3,), but declares (5,)"),
        ("Pendulum-v1", "(3, (2,)) in the policy and (3, (1,)) in the environment"),
        ("Nowhere-v0", "Nowhere"),
    ],
)
def test_changed_environment_is_rejected(tmp_path, capsys, env_id, cause):
    edit_policy(save_policy(tmp_path, env_id="toy_tasks:Drift-v0"), env_id=env_id)
    assert run_command("evaluate", tmp_path) == 2
    assert cause in capsys.readouterr().err
    assert NeedsClose.open_count == 0


def test_format_1_policy_plays_only_through_installed_script(tmp_path, capsys, script):
    directory = ROOT / "tests/data/format1" / script.ALGORITHM
    assert measure_return(capsys, directory, "--episodes", 2)[0] > 0
    edited = write_edited_script(script, tmp_path / "edited.py", LOSS_EDIT)
    assert run_command("evaluate", directory, "--script", edited) == 2
    assert "--script" in capsys.readouterr().err


def test_policy_is_never_played_through_another_actor(tmp_path, capsys):
    path = write_edited_script(sac, tmp_path / "silu.py", SILU_EDIT)
    save_policy(tmp_path, load_script("sac", path))
    assert run_command("evaluate", tmp_path) == 2
    assert "--script" in capsys.readouterr().err
    assert run_command("evaluate", tmp_path, "--script", path) == 0
    assert not capsys.readouterr().err
    save_policy(tmp_path)
    assert run_command("evaluate", tmp_path, "--script", path) == 2


def test_other_source_with_same_actor_plays_with_note(tmp_path, capsys):
    path = write_edited_script(sac, tmp_path / "loss.py", LOSS_EDIT)
    save_policy(tmp_path, load_script("sac", path))
    assert run_command("evaluate", tmp_path) == 0
    output, errors = capsys.readouterr()
    assert "another source" in errors and "--script" in errors
    assert run_command("evaluate", tmp_path, "--script", path) == 0
    assert capsys.readouterr() == (output, "")


def test_video_replaces_only_its_own_files(tmp_path, capsys):
    directory, path = tmp_path / "run", tmp_path / "clips" / "clip.mp4"
    assert run_script(sac, "--env-id", ECHO, "--total-timesteps", 1, "--run-dir", directory) == 0
    expected = measure_return(capsys, directory)
    for _ in range(2):
        assert measure_return(capsys, directory, "--video-path", path) == expected
    with imageio.get_reader(path) as reader:
        assert [frame.mean() for frame in reader.iter_data()] == pytest.approx(range(0, 200, 20), abs=3)
    assert os.listdir(path.parent) == ["clip.mp4"]

    (directory / "video.mp4").write_bytes(b"a video without a signature")
    assert run_command("evaluate", directory, "--video") == 0
    assert video.has_signature(directory / "video.mp4")

    shutil.copy(path, tmp_path / "kept.mp4")
    shutil.copy(directory / "policy.pt", tmp_path)  # video.mp4 beside this copy is in no run directory
    (tmp_path / "link.mp4").symlink_to(path)
    for name in ("video.mp4", "run/talk.mp4"):
        (tmp_path / name).write_bytes(b"the user's video")
    for name in ("kept.mp4", "link.mp4", "video.mp4", "run/talk.mp4"):
        content = (tmp_path / name).read_bytes()
        for policy_path in (directory, tmp_path):
            assert run_command("evaluate", policy_path, "--video-path", tmp_path / name) == 2
        assert "not written by evaluate" in capsys.readouterr().err
        assert (tmp_path / name).read_bytes() == content


@pytest.mark.skipif(not ctypes.util.find_library("OSMesa"), reason="needs libosmesa6")
@pytest.mark.slow
def test_mujoco_video_without_display_has_real_frames(tmp_path):
    save_policy(tmp_path, env_id="InvertedPendulum-v5")
    variables = {key: value for key, value in os.environ.items() if not re.search("DISPLAY|MUJOCO_GL|PYOPENGL", key)}
    process = launch_command("evaluate", tmp_path, "--video", "--episodes", 1, env=variables)
    output = process.communicate(timeout=TIMEOUT)[0]
    assert process.returncode == 0, output
    with imageio.get_reader(tmp_path / "video.mp4") as reader:
        first, *_, last = (frame.astype(int) for frame in reader.iter_data())
    assert first.std() > 5
    assert abs(first - last).max() > 50


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing"], "does not exist"),
        (["damaged.pt"], "damaged"),
        (["other.pt"], "not the policy.pt"),
        (["policy.pt", "policy.pt"], "one path"),
        (["policy.pt", "--episodes", 0], "--episodes"),
        (["policy.pt", "--seed", -1], "--seed"),
        (["policy.pt", "--video-path", "policy.pt"], ".mp4"),
        (["policy.pt", "--video-path", "policy.pt/a.mp4"], "is a file"),
        (["policy.pt", "--video"], "render_mode"),
        (["policy.pt", "--script", ROOT / "bivwac_ppo_continuous.py"], "implements ppo"),
        (["policy.pt", "--snapshots"], "needs directories"),
        ([".", "--snapshots"], "--snapshot-frequency"),
        ([".", "--snapshots", "--video"], "no video"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(save_policy(tmp_path, env_id="toy_tasks:Drift-v0"))
    (tmp_path / "damaged.pt").write_bytes((tmp_path / "policy.pt").read_bytes()[:200])
    torch.save({"weights": 1}, "other.pt")
    assert run_command("evaluate", *arguments) == 2
    assert cause in capsys.readouterr().err
