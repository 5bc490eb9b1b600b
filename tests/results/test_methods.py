import pytest
from analysis_helpers import load_notes, load_scores, load_summary, read_results, write_run, write_scores

from analysis.readers.labels import parse_label
from analysis.results.methods import find_default_baseline

FORMAT_2_DEFAULTS = {
    "format": 2,
    "exp_name": None,
    "num_envs": 1,
    "env_kwargs": "{}",
    "final_alpha": None,
    "alpha_schedule_steps": None,
    "gradient_steps": 1,
    "preset": "auto",
    "snapshot_frequency": 50,
    "track": True,
    "wandb_project_name": "p",
    "wandb_entity": "e",
    "run_id": "r",
    "batched": True,
}


def write_runs(directory, *configs):
    for seed, config in enumerate(configs):
        write_run(directory / str(seed), **{"seed": seed} | config)
    return directory


def load_labels(directory, **options):
    """In the order of the seeds."""
    return list(read_results(directory, **options).scores.sort_values("seed")["method"])


def test_different_runs_are_never_pooled(tmp_path):
    changes = [{}, {"env_id": "Env-v1"}, {"algorithm": "ppo"}, {"alpha": 0.0}, {"correction": True}, {"gamma": 0.9}]
    assert set(load_scores(write_runs(tmp_path, *changes))) == {
        ("sac alpha=0.5 gamma=0.99", "Env-v0", "0"),
        ("sac alpha=0.5 gamma=0.99", "Env-v1", "1"),
        ("ppo alpha=0.5", "Env-v0", "2"),
        ("sac alpha=0 gamma=0.99", "Env-v0", "3"),
        ("sac alpha=0.5 corrected gamma=0.99", "Env-v0", "4"),
        ("sac alpha=0.5 gamma=0.9", "Env-v0", "5"),
    }


def test_presets_hardware_and_studies_do_not_split_a_method(tmp_path):
    write_run(tmp_path / "a", versions={"mujoco": "1"})
    write_run(tmp_path / "b", seed=2, device="cuda", threads=4, study={"states": 5}, versions={"mujoco": "2"})
    write_run(tmp_path / "c", env_id="Other-v0", gamma=0.9)
    write_scores(tmp_path / "more.csv", {("sac alpha=0.50", "Env-v0"): [1]}, step=200)
    assert load_labels(tmp_path) == ["sac alpha=0.5"] * 4
    assert "different versions of mujoco" in load_notes(tmp_path)


def test_both_formats_pool(tmp_path):
    assert load_labels(write_runs(tmp_path, {}, FORMAT_2_DEFAULTS)) == ["sac alpha=0.5"] * 2


def test_exp_name_and_schedule_always_enter_the_label(tmp_path):
    write_runs(tmp_path, {"exp_name": "two words", "final_alpha": 0.01, "alpha_schedule_steps": 50})
    assert load_labels(tmp_path) == ['sac alpha=0.5 alpha_schedule_steps=50 exp_name="two words" final_alpha=0.01']


def test_schedule_from_mse_is_compared_with_the_constant(tmp_path):
    schedule = {"final_alpha": 0.01, "alpha_schedule_steps": 50}
    write_runs(tmp_path, {"tau": 1}, {"tau": 2}, {"tau": 2, **schedule}, {"tau": 2, "alpha": 0.1})
    assert list(load_summary(tmp_path)["baseline"].dropna()) == ["sac alpha=0.5 tau=2"] * 2


def test_different_script_hashes_are_different_methods(tmp_path):
    write_runs(tmp_path, {"script_sha256": "a" * 64}, {"script_sha256": "a" * 9 + "b" * 55, "env_id": "Other-v0"})
    assert load_labels(tmp_path) == [f"sac alpha=0.5 script_sha256=aaaaaaaaa{digit}" for digit in "ab"]
    assert "2 versions of the script" in load_notes(tmp_path)
    assert load_labels(tmp_path, ignore_settings=("script-sha256",)) == ["sac alpha=0.5"] * 2


def test_run_without_hash_counts_as_the_installed_script(tmp_path):
    from bivwac_sac_continuous import SCRIPT_SHA256

    write_runs(tmp_path, {}, {"script_sha256": SCRIPT_SHA256})
    assert load_labels(tmp_path) == ["sac alpha=0.5"] * 2
    write_run(tmp_path / "edited", seed=2, script_sha256="e" * 64)
    expected = [f"sac alpha=0.5 script_sha256={digest[:8]}" for digest in (SCRIPT_SHA256, SCRIPT_SHA256, "e" * 64)]
    assert load_labels(tmp_path) == expected


def test_ignore_settings_pools_only_the_named_settings(tmp_path):
    write_runs(tmp_path, {"tau": 1, "q_lr": 1}, {"tau": 1, "q_lr": 2}, {"tau": 2, "q_lr": 1})
    expected = ["sac alpha=0.5 tau=1", "sac alpha=0.5 tau=1", "sac alpha=0.5 tau=2"]
    assert load_labels(tmp_path, ignore_settings=("q-lr",)) == expected


def test_label_omits_settings_that_vary_together(tmp_path):
    tuned, untuned = (dict.fromkeys(["gamma", "learning_rate", "num_steps", "tau"], value) for value in (1, 2))
    write_runs(tmp_path, tuned, untuned)
    assert load_labels(tmp_path) == ["sac alpha=0.5 learning_rate=1", "sac alpha=0.5 learning_rate=2"]
    assert "also differ in gamma, num_steps, tau" in load_notes(tmp_path)
    # With a second environment, the usual settings keep the plain label, so that the method can be averaged.
    write_run(tmp_path / "2", seed=2, **tuned)
    write_run(tmp_path / "3", seed=3, env_id="Other-v0", **untuned)
    assert load_labels(tmp_path) == ["sac alpha=0.5", "sac alpha=0.5 learning_rate=2", "sac alpha=0.5", "sac alpha=0.5"]


@pytest.mark.parametrize(
    ("label", "others", "expected"),
    [
        ("sac alpha=0", ["ppo alpha=0.5"], None),
        ("sac alpha=0", ["sac alpha=0.5 final_alpha=0.1"], None),
        ("sac alpha=0 corrected", ["sac alpha=0.5 corrected", "sac alpha=0.5"], "sac alpha=0.5"),
        ("sac alpha=0 corrected", ["sac alpha=0.5 corrected"], "sac alpha=0.5 corrected"),
        ("sac alpha=0 tau=1", ["sac alpha=0.5 tau=2", "sac alpha=0.5 tau=1"], "sac alpha=0.5 tau=1"),
        ("sac alpha=0 tau=3", ["sac alpha=0.5 tau=2", "sac alpha=0.5 tau=1"], None),
    ],
)
def test_default_baseline(label, others, expected):
    baseline = find_default_baseline(parse_label(label), map(parse_label, [label, *others]))
    assert (baseline and baseline.label) == expected
