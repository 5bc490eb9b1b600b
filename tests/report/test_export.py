import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from analysis_helpers import ROOT, load_notes, load_scores, read_results, write_monitor, write_run, write_scores
from hypothesis import event, given, settings
from hypothesis import strategies as st

from analysis import InputError
from analysis.__main__ import main
from analysis.report.csv_tables import create_method_columns
from analysis.results.summary import summarize_results


def export_runs(source, path, *flags):
    assert main(["export", str(source), "--out", str(path), *map(str, flags)]) == 0
    return path


def write_released_export(path, returns_by_seed, label="sac alpha=0.5"):
    """A file of the release whose exports had neither settings nor a window."""
    rows = [
        f"{label},Env-v0,{seed},{100 * index},{value},100\n"
        for seed, returns in returns_by_seed.items()
        for index, value in enumerate(returns, start=1)
    ]
    path.write_text("method,env,seed,step,return,length\n" + "".join(rows))
    return path


run_specs = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["directory", "directory", "unfinished", "monitor", "csv"]),
        "episode_count": st.sampled_from([3, 150, 400]),
        "name": st.sampled_from(["plain", "+ours", "'=x", 'a,"b"', "é 方法"]),
        "config": st.fixed_dictionaries(
            {
                "alpha": st.sampled_from([0.5, 1e-4]),
                "seed": st.integers(0, 2),
                "env_id": st.sampled_from(["A-v0", "A-v0", "B-v0"]),
                "q_lr": st.sampled_from([3e-4, 1e-3]),
                "script_sha256": st.sampled_from(["a" * 64, "b" * 64]),
            }
        ),
    }
)
report_options = st.fixed_dictionaries(
    {"window": st.sampled_from([1, 95, 700, 2000, 100_000])},
    optional={
        "at_step": st.sampled_from([25, 1500, 3900]),
        "score": st.just("evaluation"),
        "include_unfinished": st.just(True),
        "ignore_settings": st.just(("script_sha256",)),
    },
)


def write_source(directory, rng, kind, episode_count, name, config):
    returns = rng.normal(1000, 300, episode_count) * 10.0 ** rng.integers(-6, 6)
    if kind == "monitor":
        write_monitor(directory / name / f"seed{config['seed']}/monitor.csv", returns, env=config["env_id"])
    elif kind == "csv":
        rows = {"method": f"{name} {directory.name}", "env": config["env_id"], "seed": -config["seed"]}
        directory.mkdir(parents=True)
        frame = pd.DataFrame({**rows, "step": 10 * np.arange(episode_count), "return": returns})
        frame.to_csv(directory / "curves.csv", index=False)
    else:
        write_run(directory, returns, length=10, finished=kind == "directory", exp_name=name, **config)
        steps = np.repeat(np.arange(10, 10 * episode_count, 500), 2)
        frame = pd.DataFrame({"step": steps, "return": rng.normal(size=len(steps)), "length": 7})
        frame.to_csv(directory / "evaluations.csv", index=False)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(run_specs, min_size=1, max_size=5), st.sampled_from([1, 700, 2000, 100_000]), report_options)
def test_report_on_an_export_equals_report_on_its_source_or_is_rejected(specs, export_window, options):
    with tempfile.TemporaryDirectory() as name:
        source, path, rng = Path(name, "runs"), Path(name, "curves.csv"), np.random.default_rng(0)
        for index, spec in enumerate([specs[0] | {"kind": "directory"}, *specs[1:]]):
            write_source(source / f"source{index}", rng, **spec)
        export_runs(source, path, "--window", export_window)
        try:
            actual = read_results(path, **options)
        except InputError:
            event("rejected")
            assert options["window"] > export_window or {"at_step", "include_unfinished"} & set(options)
            return
        expected = read_results(source, **options)
    # These four are all that the tables and verdicts are computed from.
    assert actual.methods == expected.methods
    assert actual.length_ranges == expected.length_ranges
    pd.testing.assert_frame_equal(*(r.scores.drop(columns="source") for r in (actual, expected)), check_exact=True)
    pd.testing.assert_frame_equal(*(create_method_columns(r, set()) for r in (actual, expected)))
    if "at_step" not in options:  # which moves the ranges of steps that a curve is averaged over
        np.testing.assert_allclose(actual.curves["step"], expected.curves["step"], atol=0.5)
        np.testing.assert_allclose(actual.curves["return"], expected.curves["return"], rtol=1e-6)


def test_export_is_small_and_rejects_a_longer_window(tmp_path):
    write_run(tmp_path / "run", np.arange(5000), length=10)
    path = export_runs(tmp_path / "run", tmp_path / "new" / "curves.csv", "--window", 300)
    assert len(pd.read_csv(path)) == 100 + 30
    assert list(load_scores(path, window=300).values()) == [4984.5]
    with pytest.raises(InputError, match=r"curves\.csv .* --window 301"):
        read_results(path, window=301)
    with pytest.raises(InputError, match="--at-step 20000"):
        read_results(path, window=300, at_step=20_000)
    with pytest.raises(InputError, match="--window 301"):
        read_results(export_runs(path, tmp_path / "again.csv", "--window", 100), window=301)


def test_separate_exports_keep_their_settings(tmp_path):
    for seed, q_lr in enumerate([0.001, 0.002, 0.001]):
        export_runs(write_run(tmp_path / str(seed), [seed], seed=seed, q_lr=q_lr), tmp_path / f"exports/{seed}.csv")
    labels = [label for label, _, _ in load_scores(tmp_path / "exports")]
    assert labels == ["sac alpha=0.5 q_lr=0.001", "sac alpha=0.5 q_lr=0.001", "sac alpha=0.5 q_lr=0.002"]


def test_committed_tuned_and_untuned_runs_stay_apart():
    tuned, untuned = (
        ROOT / "docs/results" / name for name in ("full_length/ppo_Hopper-v4.csv", "ppo_hopper_untuned.csv")
    )
    expected = summarize_results(read_results(tuned)).cells.dropna(subset="baseline")
    actual = summarize_results(read_results(tuned, untuned)).cells
    assert sorted(actual["seeds"]) == [3, 5, 5, 5, 5, 5]
    assert list(actual["difference"].dropna()) == list(expected["difference"])


@pytest.mark.parametrize("export_name", ["0_first.csv", "z_last.csv"])
def test_export_among_its_runs_does_not_displace_them(tmp_path, export_name):
    write_run(tmp_path / "runs/a", np.arange(1000), length=10)
    expected = read_results(tmp_path / "runs").scores
    export_runs(tmp_path / "runs", tmp_path / "runs" / export_name, "--window", 50)
    pd.testing.assert_frame_equal(read_results(tmp_path / "runs").scores, expected)
    assert "duplicate" not in load_notes(tmp_path / "runs")


def test_released_export_among_its_runs_is_left_out(tmp_path):
    write_run(tmp_path / "a", [1, 3], q_lr=1)
    write_run(tmp_path / "b", [5, 7], q_lr=2)  # added after the export, whose label therefore lacks q_lr
    write_released_export(tmp_path / "0.csv", {1: [1, 3]})
    assert list(read_results(tmp_path).scores["source"]) == [str(tmp_path / "a"), str(tmp_path / "b")]


def test_extended_run_displaces_its_released_export(tmp_path):
    write_run(tmp_path / "a", [1, 3, 5, 7])
    write_released_export(tmp_path / "0.csv", {1: [1, 3], 2: [2, 2]})
    assert list(load_scores(tmp_path).values()) == [4, 2]


def test_released_exports_pool_with_a_note(tmp_path):
    write_released_export(tmp_path / "a.csv", {1: [1, 3], 2: [2, 4]}, label="'+ours")
    write_released_export(tmp_path / "b.csv", {2: [2, 4], 3: [9, 9]}, label="'+ours")
    assert load_scores(tmp_path) == {
        ("+ours", "Env-v0", seed): score for seed, score in zip("123", (2, 3, 9), strict=True)
    }
    assert "b.csv records neither settings nor a window" in load_notes(tmp_path)


@pytest.mark.parametrize("other_returns", [[1, 4], [0, 3], [2, 2], [1, 3, 2]])
def test_released_exports_that_conflict_are_rejected(tmp_path, capsys, other_returns):
    write_released_export(tmp_path / "tuned.csv", {1: [1, 3]})
    write_released_export(tmp_path / "untuned.csv", {1: other_returns})
    assert main(["report", str(tmp_path), "--out", str(tmp_path / "report")]) == 2
    error = capsys.readouterr().err
    assert "/tuned.csv" in error and "/untuned.csv" in error


def test_released_export_of_another_experiment_is_not_pooled_with_runs(tmp_path):
    write_run(tmp_path / "a", [1, 3])
    write_released_export(tmp_path / "other.csv", {1: [8, 9], 2: [9, 9]})
    with pytest.raises(InputError, match=r"a and .*other\.csv hold different data"):
        read_results(tmp_path)


def test_unfinished_run_is_left_out_by_name(tmp_path, capsys):
    write_run(tmp_path / "runs/done", seed=1)
    write_run(tmp_path / "runs/stopped", seed=2, finished=False)
    path = export_runs(tmp_path / "runs", tmp_path / "curves.csv")
    assert set(pd.read_csv(path)["seed"]) == {1}
    assert "stopped" in capsys.readouterr().err
    with pytest.raises(InputError, match="omits unfinished runs"):
        read_results(path, at_step=100)


@pytest.mark.parametrize("is_link", [False, True])
def test_existing_path_is_not_overwritten(tmp_path, capsys, is_link):
    source = write_scores(tmp_path / "in.csv", {("mine", "Env-v0"): [1, 2]})
    path = tmp_path / "out.csv"
    path.symlink_to("missing.csv") if is_link else shutil.copy(source, path)
    assert main(["export", str(source), "--out", str(path)]) == 2
    assert "exists" in capsys.readouterr().err
    assert path.is_symlink() if is_link else path.read_bytes() == source.read_bytes()


@pytest.mark.parametrize("name", ["=1+1", "+ours", "-ours", "@home", "'quoted"])
def test_name_is_no_formula_and_round_trips(tmp_path, name):
    path = export_runs(write_scores(tmp_path / "in.csv", {(name, "Env-v0"): [-1.5]}), tmp_path / "out.csv")
    assert path.read_text().splitlines()[1].startswith(f"'{name.lstrip("'")},Env-v0,0,1000000,-1.5,")
    assert load_scores(path) == {(name, "Env-v0", "0"): -1.5}


def test_export_can_be_renamed_and_sorted_in_a_spreadsheet(tmp_path):
    path = export_runs(write_run(tmp_path / "run", np.arange(500)), tmp_path / "curves.csv", "--window", 200)
    frame = pd.read_csv(path).assign(method="ours").sort_values("return", ascending=False)
    frame.to_csv(path, sep=";", decimal=",", index=False)
    assert load_scores(path, window=200) == {("ours", "Env-v0", "1"): 498.5}
    frame.assign(run_metadata="").to_csv(path, index=False)
    with pytest.raises(InputError, match="no run_metadata"):
        read_results(path)
    frame.drop(columns="run_metadata").to_csv(path, index=False)
    with pytest.raises(InputError, match="lost its column run_metadata"):
        read_results(path)
    frame.assign(kind="eval").to_csv(path, index=False)
    with pytest.raises(InputError, match="kind must be evaluation or empty"):
        read_results(path)
