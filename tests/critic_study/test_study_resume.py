"""Stopping, resuming and extending the critic study, and the state recorder's format-1 runs."""

import shutil

import numpy as np
import pytest
from study_support import (
    assert_same_study,
    get_column,
    get_gradient_flags,
    read_rows,
    run_plain,
    run_study,
    run_until,
)
from support import ROOT, ppo, read_files, read_json, read_state, run_main, sac, trpo

import critic_compare
from analysis import InputError
from analysis.studies import visits_record

FORMAT_1 = ROOT / "tests/data/format1_study"
FORMAT_1_FLAGS = "--total-timesteps 96 --no-compile --device cpu --hidden-size 4"
FORMAT_1_ON_POLICY_FLAGS = "--num-steps 32 --minibatch-size 16 --update-epochs 2"


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (sac, "--env-id Hopper-v5 --num-envs 2"),
        (ppo, "--env-id critic_tasks:GlobalNoise-v0 --anneal-lr --steps-per-state 40"),
        (trpo, "--env-id critic_tasks:LegacyNoise-v0 --final-alpha 0.4"),
    ],
)
def test_resume_is_exact_before_during_and_after_a_measurement(script, flags, tmp_path, monkeypatch):
    flags = [*flags.split(), "--shadow-alphas", "--correction", "--horizon", 5, *get_gradient_flags(script)]
    assert run_study(script, *flags, "--run-dir", tmp_path / "expected") == 0
    flags += ["--run-dir", tmp_path / "actual"]
    last_step = 62 if script is sac else 63
    for method_name, step in [("on_step", last_step), ("plan_measurement", 64), ("measure_values", 128)]:
        run_until(monkeypatch, method_name, step, script, *flags)
        assert read_json(tmp_path / "actual/progress.json") == {"step": step, "finished": False}
    assert set(get_column(read_rows(tmp_path / "actual/critics.csv"), "step")) == {64}
    assert run_main(critic_compare.main, [script.ALGORITHM, "--run-dir", tmp_path / "actual"]) == 0
    assert_same_study(tmp_path / "actual", tmp_path / "expected")
    assert read_state(tmp_path / "actual")["workers"] == 1


def test_crash_after_a_resumed_measurement_logs_it_once(tmp_path, monkeypatch):
    assert run_study(ppo, "--run-dir", tmp_path / "expected") == 0
    run_until(monkeypatch, "measure_values", 64, ppo, "--run-dir", tmp_path / "actual")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(critic_compare.CriticStudy, "on_step", lambda *_: 1 / 0)
        run_study(ppo, "--run-dir", tmp_path / "actual")
    assert run_study(ppo, "--run-dir", tmp_path / "actual") == 0
    assert_same_study(tmp_path / "actual", tmp_path / "expected")


@pytest.mark.parametrize("script", [sac, ppo])
def test_extension_keeps_earlier_measurements(script, tmp_path):
    flags = ["--shadow-alphas", *(["--learning-starts", 110] if script is sac else [])]
    assert run_study(script, *flags, "--total-timesteps", 256, "--run-dir", tmp_path / "fresh") == 0
    for total in (128, 256):
        assert run_study(script, *flags, "--total-timesteps", total, "--run-dir", tmp_path / "extended") == 0
    fresh, extended = (read_rows(tmp_path / name / "critics.csv") for name in ("fresh", "extended"))
    assert get_column(fresh, "step", role="main").tolist() == [128, 256]
    assert get_column(extended, "step", role="main").tolist() == [64, 128, 256]
    assert extended[-2:] == fresh[-2:]


def test_directory_of_another_study_or_plain_run_is_unchanged(tmp_path, capsys):
    assert run_study(ppo, "--run-dir", tmp_path / "study") == 0
    assert run_plain(ppo, "--run-dir", tmp_path / "plain") == 0
    files = read_files(tmp_path)
    for run, name, flags, message in [
        (run_study, "study", ["--states", 7], "--states mismatch: checkpoint has 6, command line has 7"),
        (run_study, "study", ["--shadow-alphas", 0.2], "--shadow-alphas mismatch"),
        (run_study, "study", ["--gradients"], "--gradients mismatch"),
        (run_study, "study", ["--gamma", 0.9], "--gamma mismatch"),
        (run_study, "plain", [], "not a critic study"),
        (run_plain, "study", [], "critics.csv"),
    ]:
        assert run(ppo, *flags, "--run-dir", tmp_path / name) == 2
        assert message in capsys.readouterr().err
    assert read_files(tmp_path) == files


def test_format_1_study_resumes_to_the_released_results(script, tmp_path):
    """SAC and TRPO were stopped at step 57. PPO was stopped in the measurement at step 64, after jobs 0 and 2 of 3."""
    directory = shutil.copytree(FORMAT_1 / script.ALGORITHM, tmp_path / "run")
    flags = f"{FORMAT_1_FLAGS} --env-id Pendulum-v1 --alpha 0.1 --gamma 0.8 --correction --shadow-alphas"
    flags += " --measurements 3 --states 4 --rollouts 10 --workers 1 "
    flags += "--learning-starts 20 --batch-size 8" if script is sac else FORMAT_1_ON_POLICY_FLAGS
    flags += " --gradients --gradient-batches 2 --gradient-batch-sizes 20" * (script is ppo)
    assert run_main(critic_compare.main, [script.ALGORITHM, *flags.split(), "--run-dir", directory]) == 0
    actual, expected = (
        read_rows(directory / "values.csv"),
        read_rows(FORMAT_1 / f"expected/{script.ALGORITHM}_values.csv"),
    )
    for name in expected[0].keys() - {"role"}:
        np.testing.assert_allclose(get_column(actual, name), get_column(expected, name), rtol=1e-3, atol=1e-4)


def test_format_1_jobs_of_32_rollouts_are_split():
    results = np.arange(2 * 70).reshape(2, 70)
    study = object.__new__(critic_compare.CriticStudy)
    study.measurement = {"probes": [{}] * 7, "jobs": {"true values": {0: results[:, :32], 2: results[:, 64:]}}}
    study.migrate_format_1()
    expected = {0: results[:, :16], 1: results[:, 16:32], 4: results[:, 64:]}
    np.testing.assert_equal(study.get_progress("true values")["results"], expected)


def test_format_1_recorder_run_resumes(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "recorder", tmp_path / "run")
    flags = f"{FORMAT_1_FLAGS} {FORMAT_1_ON_POLICY_FLAGS} --env-id MountainCarContinuous-v0"
    assert (directory / visits_record.STATES).stat().st_size == 45 * 8
    visits_record.record([*flags.split(), "--run-dir", str(directory)])
    actual, expected = (np.fromfile(path / visits_record.STATES, "<f4") for path in (directory, FORMAT_1 / "expected"))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_recorder_rejects_several_environments(tmp_path):
    with pytest.raises(InputError, match="--num-envs must be 1"):
        visits_record.record(["--num-envs", "2", "--run-dir", str(tmp_path / "run")])
    assert not (tmp_path / "run").exists()
