"""Grids, their directory names, and the settings that they take from existing runs."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
from command_support import ECHO, LOSS_EDIT, write_edited_script
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, ppo, read_json, sac
from sweep_support import plan_sac, train_in_process

from analysis import InputError
from analysis.scripts import load_script
from analysis.sweep.axes import format_name_prefix, split_values
from analysis.sweep.grid import plan_runs

NEW_FIELDS = "    hidden_size: int = 256\n", "    widths: tuple[int, ...] = (1,)\n    hidden_size: int = 256\n"


def test_spec_has_preset_buffer_size_and_released_name(tmp_path):
    hopper, humanoid = plan_runs("sac", ["Hopper-v4", "Humanoid-v4"], [0.0], [1], ["--correction"], tmp_path)
    assert hopper.name == "Hopper-v4__sac__alpha0__corrected__seed1"
    assert (hopper.total_timesteps, hopper.buffer_bytes) == (1_000_000, 4 * (11 + 11 + 3 + 2) * 1_000_000)
    assert (humanoid.total_timesteps, humanoid.buffer_bytes) == (2_000_000, 4 * (376 + 376 + 17 + 2) * 1_000_000)


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        ("q-lr=1e-4,0.0001,1e-3", [1e-4, 1e-3]),
        ("autotune=true,False", [True, False]),
        ("correction=false,true", [False, True]),
        ("final_alpha=None,0.1", [None, 0.1]),
        ("preset=paper,none", ["paper", "none"]),
        ('exp-name=a/b,a_b,"a,b",A_B', ["a/b", "a_b", "a,b", "A_B"]),
        ('env-kwargs={},{"scale":2,"render_mode":null}', ["{}", '{"render_mode": null, "scale": 2}']),
        ("widths=[4,8],16 32,[]", [(4, 8), (16, 32), ()]),
    ],
)
def test_vary_sets_each_value(tmp_path, axis, expected):
    path = write_edited_script(sac, tmp_path / "edited.py", NEW_FIELDS) if "widths" in axis else None
    specs = plan_sac(tmp_path, axes=[axis], script_path=path)
    field_name = axis.partition("=")[0].replace("-", "_")
    assert [getattr(load_script("sac", path).parse_args(spec.flags), field_name) for spec in specs] == expected
    assert len({spec.name.lower() for spec in specs}) == len(expected)
    assert all(spec.directory.parent == tmp_path for spec in specs)


def test_names_ignore_axis_order_and_value_spelling(tmp_path):
    (first,) = plan_sac(tmp_path, axes=["tau=0.10", "gamma=9e-1"])
    (second,) = plan_sac(tmp_path, axes=["gamma=0.9", "tau=.1"])
    assert first.name == second.name == "analysis_envs_Echo-v0__sac__alpha0.5__gamma-0.9__tau-0.1__seed1"


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.text("aA_-./ é,", max_size=300), min_size=2, max_size=4, unique=True), st.integers(1, 12))
def test_names_are_safe_and_unique(texts, axis_count):
    names = [f"setting{index}" for index in range(axis_count)]
    base = {"env_id": "Ant-v4", "exp_name": None, "alpha": 0.5, "correction": False}
    prefixes = [format_name_prefix("sac", base | dict.fromkeys(names, text), names, False) for text in texts]
    assert len({prefix.lower() for prefix in prefixes}) == len(texts)
    assert all(re.fullmatch(r"[\w.+-]{1,220}", prefix, re.ASCII) for prefix in prefixes)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.dictionaries(st.text(',}"a'), st.lists(st.text(",]\\"), max_size=2), max_size=2), min_size=1))
def test_split_values_keeps_json_whole(objects):
    assert [json.loads(value) for value in split_values(",".join(map(json.dumps, objects)))] == objects


def test_omitted_flags_take_saved_values(tmp_path):
    path = write_edited_script(sac, tmp_path / "edited.py", NEW_FIELDS)
    script, flags = load_script("sac", path), ["--gamma", 0.9, "--no-autotune", "--widths", 2, 3]
    (first,) = train_in_process(plan_sac(tmp_path, *flags, script_path=path), script_path=path)
    expected = script.load_args(torch.load(first.directory / "checkpoint.pt")["config"])

    specs = plan_runs("sac", [ECHO, "Pendulum-v1"], [0.5, 0.1], [1, 2], [], tmp_path, script_path=path)
    assert [spec.is_finished for spec in specs] == [True] + [False] * 7
    for spec in specs:
        args = script.parse_args(spec.flags)
        assert replace(args, env_id=ECHO, alpha=0.5, seed=1, run_dir=expected.run_dir, device="cpu") == expected


def test_each_run_keeps_its_own_saved_values(tmp_path):
    train_in_process(plan_sac(tmp_path, "--gamma", 0.9) + plan_sac(tmp_path, "--gamma", 0.8, seeds=[2]))
    specs = plan_sac(tmp_path, "--total-timesteps", 101, seeds=[1, 2])
    assert [sac.parse_args(spec.flags).gamma for spec in specs] == [0.9, 0.8]
    with pytest.raises(InputError, match=r"seed2: --gamma mismatch: checkpoint has 0\.8, command line has 0\.9"):
        plan_sac(tmp_path, "--gamma", 0.9, seeds=[1, 2])


def test_directory_of_another_seed_is_rejected(tmp_path):
    first, second = plan_sac(tmp_path, seeds=[1, 2])
    train_in_process([first])
    shutil.copytree(first.directory, second.directory)
    with pytest.raises(InputError, match="--seed mismatch"):
        plan_sac(tmp_path, seeds=[1, 2])


@pytest.mark.parametrize("content", [None, b"damaged"])
def test_finished_run_without_checkpoint_is_validated(tmp_path, content):
    (spec,) = train_in_process(plan_sac(tmp_path))
    path = spec.directory / "checkpoint.pt"
    path.write_bytes(content) if content else path.unlink()
    assert plan_sac(tmp_path)[0].is_finished
    with pytest.raises(InputError, match="--gamma mismatch"):
        plan_sac(tmp_path, "--gamma", 0.9)


def test_format_1_sweep_keeps_paper_preset_for_unstarted_runs(tmp_path):
    shutil.copytree(ROOT / "tests/data/format1/ppo", tmp_path / "toy_tasks_Drift-v0__ppo__alpha0.5__seed1")
    flags = ["--total-timesteps", "64", "--num-steps", "64", "--no-compile"]
    started, hopper = plan_runs("ppo", ["toy_tasks:Drift-v0", "Hopper-v4"], [0.5], [1], flags, tmp_path)
    assert started.is_finished
    assert ppo.parse_args(hopper.flags).gamma == 0.999
    (fresh,) = plan_runs("ppo", ["Hopper-v4"], [0.5], [1], flags, tmp_path / "new")
    assert ppo.parse_args(fresh.flags).gamma == 0.99


@pytest.mark.parametrize(("env_id", "is_rescaled"), [("toy_tasks:Drift-v0", False), ("toy_tasks:Offset-v0", True)])
def test_resolved_action_rescaling_is_not_a_mismatch(tmp_path, env_id, is_rescaled):
    flags = ["--total-timesteps", "8", "--num-steps", "8", "--no-compile", "--rescale-actions"]
    train_in_process(plan_runs("ppo", [env_id], [0.5], [1], flags, tmp_path), "ppo")
    first, second = plan_runs("ppo", [env_id], [0.5], [1, 2], flags, tmp_path)
    assert read_json(first.directory / "config.json")["rescale_actions"] is is_rescaled
    assert first.is_finished and not second.inherited_flags


def test_other_source_never_shares_a_directory(tmp_path):
    edited = write_edited_script(sac, tmp_path / "edited.py", LOSS_EDIT)
    recommented = write_edited_script(sac, tmp_path / "recommented.py", ("# Polyak averaging", "# A new comment"))
    (spec,) = train_in_process(plan_sac(tmp_path))
    assert plan_sac(tmp_path, script_path=recommented)[0].is_finished
    with pytest.raises(InputError, match="another source"):
        plan_sac(tmp_path, script_path=edited)
    assert plan_sac(tmp_path, script_path=edited, allow_source_change=True)[0].directory == spec.directory
    assert plan_sac(tmp_path, "--exp-name", "edited", script_path=edited)[0].directory != spec.directory

    shutil.copytree(ROOT / "tests/data/format1/sac", tmp_path / "toy_tasks_Drift-v0__sac__alpha0.5__seed1")
    with pytest.raises(InputError, match="another source"):
        plan_runs("sac", ["toy_tasks:Drift-v0"], [0.5], [1], [], tmp_path, script_path=edited)


def test_seeds_of_one_configuration_share_one_checkpoint_read(tmp_path, monkeypatch):
    seeds = range(1, 21)
    first, *others = plan_sac(tmp_path, seeds=seeds)
    train_in_process([first])
    for seed, spec in enumerate(others, start=2):
        shutil.copytree(first.directory, spec.directory)
        (spec.directory / "config.json").write_text(
            json.dumps(read_json(first.directory / "config.json") | {"seed": seed})
        )
    paths, read_file = set(), sac.read_file
    monkeypatch.setattr(
        sac, "read_file", lambda path, *args, **options: paths.add(path) or read_file(path, *args, **options)
    )
    assert all(spec.is_finished for spec in plan_sac(tmp_path, seeds=seeds))
    assert paths == {first.directory / "checkpoint.pt"}
