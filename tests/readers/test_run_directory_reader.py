import numpy as np
import pytest
from analysis_helpers import ROOT, load_notes, load_scores, read_results, write_run

from analysis import InputError
from analysis.readers import read_runs


def test_excluded_runs_are_named(tmp_path):
    write_run(tmp_path / "a_good", [1, 3])
    write_run(tmp_path / "b_again", [100, 100])
    write_run(tmp_path / "c_stopped", [50], seed=2, total_timesteps=200, finished=False)
    write_run(tmp_path / "d_diverged", [1, np.nan], seed=3)
    write_run(tmp_path / "e_new", [], seed=4, finished=False)
    assert load_scores(tmp_path, tmp_path / "a_good") == {("sac alpha=0.5", "Env-v0", "1"): 2}
    lines = load_notes(tmp_path).splitlines()
    for directory, reason in {
        "b_again": "duplicate",
        "c_stopped": "100 of 200",
        "d_div": "finite",
        "e_new": "no fin",
    }.items():
        assert any(directory in line and reason in line for line in lines)
    assert "Too few seeds" in load_notes(tmp_path)
    assert load_scores(tmp_path, include_unfinished=True)["sac alpha=0.5", "Env-v0", "2"] == 50


@pytest.mark.parametrize(("total", "finished"), [(150, True), (200, True), (299, True), (300, False)])
def test_completion_is_inferred_without_progress_file(tmp_path, total, finished):
    (run,) = read_runs([write_run(tmp_path / "run", [1, 2], total_timesteps=total, finished=None)], [])
    assert run.finished is finished


def test_partial_last_line_is_dropped(tmp_path):
    with (write_run(tmp_path / "run", [1, 3]) / "episodes.csv").open("a") as file:
        file.write("300,99")
    assert list(load_scores(tmp_path).values()) == [2]


@pytest.mark.parametrize(("finished", "expected"), [(True, 2), (False, 1)])
def test_last_line_without_newline_counts_once_the_run_has_finished(tmp_path, finished, expected):
    path = write_run(tmp_path / "run", [1, 3], finished=finished) / "episodes.csv"
    path.write_text(path.read_text().rstrip())
    assert list(load_scores(tmp_path, include_unfinished=True).values()) == [expected]


def test_released_run_directories_are_read():
    labels = {label for label, _, _ in load_scores(ROOT / "tests/data/format1")}
    assert labels == {"ppo alpha=0.5", "sac alpha=0.0001", "trpo alpha=0.5"}


@pytest.mark.parametrize(("config", "cause"), [({"format": 3}, "has format 3"), ({"alpha": "0.5"}, "invalid alpha")])
def test_invalid_config_is_rejected(tmp_path, config, cause):
    with pytest.raises(InputError, match=cause):
        read_results(write_run(tmp_path / "run", **config))
