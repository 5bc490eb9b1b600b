import numpy as np
import pandas as pd
import pytest
import scipy.stats
from analysis_helpers import read_results, write_scores
from hypothesis import given, settings
from hypothesis import strategies as st

from analysis.results import stats
from analysis.results.summary import summarize_results

BASELINE, METHOD = "sac alpha=0.5", "sac alpha=0.0001"
samples = st.lists(st.integers(-5, 5).map(float), min_size=1, max_size=8).map(np.array)


@pytest.fixture
def summarize(tmp_path):
    def summarize_cells(cells, baseline=None):
        summary = summarize_results(read_results(write_scores(tmp_path / "scores.csv", cells)), baseline)
        return summary.cells.set_index(["method", "env"]), summary.aggregate.set_index("method")

    return summarize_cells


def get_bounds(row, name):
    return row[f"{name}_low"], row[f"{name}_high"]


def test_point_estimates(summarize):
    row = summarize({("m", "e"): [30, 0, 1, 2, 3, 7, 9, 12]})[0].loc["m", "e"]
    assert (row["seeds"], row["mean"], row["median"]) == (8, 8, 5)
    assert row["iqm"] == (2 + 3 + 7 + 9) / 4
    assert row["std"] == pytest.approx(((64 + 49 + 36 + 25 + 1 + 1 + 16 + 484) / 7) ** 0.5)


def test_intervals_match_scipy_t_tests(summarize):
    sample, baseline = np.array([31.0, 12, 55, 40, 47]), np.array([20.0, 22, 25, 19, 30, 21, 24])
    row = summarize({(METHOD, "e"): sample, (BASELINE, "e"): baseline})[0].loc[METHOD, "e"]
    assert get_bounds(row, "mean") == pytest.approx(scipy.stats.ttest_1samp(sample, 0).confidence_interval())
    welch = scipy.stats.ttest_ind(sample, baseline, equal_var=False)
    assert get_bounds(row, "difference") == pytest.approx(welch.confidence_interval())
    for bound in get_bounds(row, "improvement"):  # Fieller's bounds are the ratios that Welch's test just rejects
        test = scipy.stats.ttest_ind(sample, (1 + bound / 100) * baseline, equal_var=False)
        assert test.pvalue == pytest.approx(0.05, abs=1e-6)


def test_delta_method_matches_hand_calculation(summarize):
    # Only one sample varies: its mean has a standard error of √0.5, and enters with the weight 100 / 2 / 10.
    cells = {(METHOD, "a"): [10, 11, 12, 13, 14], (BASELINE, "a"): [10] * 5}
    row = summarize(cells | {(METHOD, "b"): [-3] * 5, (BASELINE, "b"): [-5] * 5})[1].loc[METHOD]
    margin = 2.7764 * 5 * 0.5**0.5
    assert get_bounds(row, "improvement") == pytest.approx((30 - margin, 30 + margin), abs=1e-3)
    assert row["verdict"] == stats.BETTER


def test_bootstrap_interval_of_the_probability_is_binomial(summarize):
    # Of 10 fair draws, at most 1 wins with probability 1.1% and at most 2 with 5.5%: the 2.5% quantile is 2.
    row = summarize({(METHOD, "e"): [0, 2] * 5, (BASELINE, "e"): [1] * 5})[0].loc[METHOD, "e"]
    assert get_bounds(row, "probability") == pytest.approx((0.2, 0.8))


def test_intervals_depend_neither_on_order_nor_on_other_methods(summarize):
    expected = summarize({("m", "e"): [1, 5, 2.5, 9, 4.2]})[0]
    actual = summarize({("a", "e"): [3, 4], ("m", "e"): [9, 4.2, 5, 2.5, 1]})[0]
    pd.testing.assert_series_equal(actual.loc["m", "e"], expected.loc["m", "e"], check_exact=True)


@pytest.mark.filterwarnings("error")
def test_one_seed_has_no_interval_and_no_verdict(summarize):
    row = summarize({(METHOD, "e"): [3], (BASELINE, "e"): [2]})[0].loc[METHOD, "e"]
    assert row[["std", "mean_low", "improvement_high"]].isna().all()
    assert (row["improvement"], row["verdict"]) == (50, stats.TOO_FEW)


def test_improvement_over_a_negative_baseline_is_positive(summarize):
    row = summarize({(METHOD, "e"): [-100, -200], (BASELINE, "e"): [-200, -200]})[0].loc[METHOD, "e"]
    assert (row["difference"], row["improvement"], row["probability"]) == (50, 25, 0.75)
    assert row["improvement_low"] < 25 < row["improvement_high"]


def test_baseline_near_zero_gives_no_improvement_interval(summarize):
    cells = {(METHOD, env): [50, 51, 52, 53, 54] for env in "ab"} | {(BASELINE, env): [-2, -1, 0, 2, 3] for env in "ab"}
    by_env, aggregate = summarize(cells)
    assert by_env["improvement_low"].isna().all()
    assert (by_env.loc[(METHOD, "a"), "verdict"], aggregate.loc[METHOD, "verdict"]) == (stats.BETTER, stats.UNDEFINED)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("sample", "baseline", "expected"),
    [
        ([11, 12, 13, 14, 15], [1, 2, 3, 4, 5], stats.BETTER),
        ([1, 2, 3, 4, 5], [11, 12, 13, 14, 15], stats.WORSE),
        ([3, 4, 5, 6, 7], [1, 2, 3, 4, 5], stats.NOISE),  # p = 0.08; the percentile bootstrap excludes zero
        ([21, 22], [1, 2], stats.TOO_FEW),
        ([1, 2, 3, 4, 5], [0] * 5, stats.BETTER),
        ([7] * 5, [7] * 5, stats.NOISE),
    ],
)
def test_verdict(summarize, sample, baseline, expected):
    assert summarize({(METHOD, "e"): sample, (BASELINE, "e"): baseline})[0].loc[METHOD, "e"]["verdict"] == expected


def test_aggregate_is_stratified_by_environment(summarize):
    # The seeds of an environment are all equal, so only variation between environments could widen an interval.
    cells = {(METHOD, "a"): [2] * 5, (BASELINE, "a"): [1] * 5, (METHOD, "b"): [500] * 9, (BASELINE, "b"): [1000] * 5}
    row = summarize(cells)[1].loc[METHOD]
    assert list(row[["improvement", "improvement_low", "improvement_high"]]) == [25, 25, 25]
    assert list(row[["probability", "probability_low", "mean", "mean_low", "mean_high"]]) == [0.5] * 5


def test_named_baseline_is_compared_only_on_shared_environments(summarize):
    by_env, aggregate = summarize({("new", "a"): [3, 3], ("new", "b"): [9, 9], ("old", "a"): [2, 2]}, baseline="old")
    assert by_env["improvement"].dropna().to_dict() == {("new", "a"): 50}
    assert aggregate.loc["new", "compared_tasks"] == 1


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(samples, samples)
def test_probability_of_improvement_counts_pairs(sample, baseline):
    wins = [1 if a > b else 0.5 if a == b else 0 for a in sample for b in baseline]
    assert stats.estimate_win_probability([(sample, baseline)])[0] == pytest.approx(sum(wins) / len(wins))
