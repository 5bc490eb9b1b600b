import numpy as np
import pytest
from analysis_helpers import read_results, write_run, write_scores, write_study

from analysis.report import figures, plotting
from analysis.results.summary import summarize_results


def draw_figures(path, **options):
    loaded = read_results(path, **options)
    return {name: figure for name, figure, _ in figures.draw_figures(loaded, summarize_results(loaded))}


def get_texts(texts):
    return [text.get_text().strip() for text in texts]


def test_figures_show_the_data_in_one_colour_per_alpha(tmp_path):
    for seed, returns in enumerate([(1, 2), (3, 6)]):
        write_study(
            write_run(tmp_path / f"{seed}", returns, seed=seed), [100, 200], [0, 0.1], np.random.default_rng(seed)
        )
        write_run(tmp_path / f"other{seed}", seed=seed, alpha=0.1)
    by_kind = {name.split("_sac")[0]: figure for name, figure in draw_figures(tmp_path, window=100).items()}
    assert set(by_kind) == {
        "sensitivity",
        "scores",
        "learning_curves",
        "episode_lengths",
        "critic_errors",
        "critic_delta",
        "gradient_cosine",
    }
    assert all(ax.get_xlabel() and ax.get_ylabel() for figure in by_kind.values() for ax in figure.axes)

    def get_lines(name):
        return {line.get_label().strip(): line for line in by_kind[name].axes[0].lines}

    assert get_lines("learning_curves")["sac alpha=0.5"].get_xydata().tolist() == [[100, 2], [200, 4]]
    assert by_kind["learning_curves"].axes[0].get_title() == "Env-v0, 2 seeds"
    color = get_lines("learning_curves")["sac alpha=0.1"].get_color()
    assert get_lines("critic_errors")["α = 0.1, shadow"].get_color() == color
    assert get_lines("gradient_cosine")["α = 0.1, shadow"].get_color() == color
    deltas = [line.get_ydata()[0] for line in by_kind["critic_delta"].axes[0].lines[:3]]
    assert deltas == pytest.approx([0.5, 0.4, 0], rel=0.2)


@pytest.mark.parametrize("count", [3, 15])
def test_no_two_alphas_share_a_colour(count):
    palette = plotting.create_palette([index / 16 for index in range(count)])
    assert len({str(color) for color in palette.values()}) == len(palette) >= count


def test_band_is_students_interval(tmp_path):
    for seed, returns in enumerate([(1, 10), (2, 20), (3, 30)]):
        write_run(tmp_path / str(seed), returns, seed=seed)
    (band,) = draw_figures(tmp_path)["learning_curves_sac"].axes[0].collections
    heights = band.get_paths()[0].vertices[:, 1]
    margin = 4.3027 * 10 / 3**0.5  # t with 2 degrees of freedom
    assert (heights.min(), heights.max()) == pytest.approx((20 - margin, 20 + margin), abs=1e-3)


@pytest.mark.filterwarnings("error")
def test_names_stay_text(tmp_path):
    path = write_scores(tmp_path / "runs.csv", {(name, "$e$"): [1, 2] for name in ("$x_1", "_hidden", "\u0378")})
    figure = draw_figures(path)["learning_curves"]
    assert get_texts(figure.legends[0].texts) == [r"\$x_1", "_hidden", "[U+0378]"]
    figure.draw_without_rendering()


def test_each_panel_has_ticks_only_for_its_own_methods(tmp_path):
    alphas = {"A-v0": [0, 0.5], "B-v0": [0.1, 0.5, 0.9]}
    cells = {(f"ppo alpha={alpha}", env): [1] for env in alphas for alpha in alphas[env]}
    axes = draw_figures(write_scores(tmp_path / "runs.csv", cells))["scores_ppo"].axes
    assert [get_texts(ax.get_xticklabels()) for ax in axes] == [["0", "0.5"], ["0.1", "0.5", "0.9"]]


def test_algorithms_that_differ_in_case_get_distinct_file_names(tmp_path):
    path = write_scores(tmp_path / "runs.csv", {("ppo alpha=0", "e"): [1], ("PPO alpha=0", "e"): [1]})
    assert len({name.lower() for name in draw_figures(path)}) == 4


def test_sensitivity_has_a_line_per_setting_in_numeric_order(tmp_path):
    alphas, batch_sizes = [0, 1e-4, 1e-2, 0.5], [64, 256, 1024]
    for alpha in alphas:
        for batch_size in batch_sizes:
            write_run(tmp_path / f"{alpha}_{batch_size}", [batch_size + alpha], alpha=alpha, batch_size=batch_size)
    write_run(tmp_path / "schedule", [-1], batch_size=64, final_alpha=0.01, alpha_schedule_steps=10)
    figure = draw_figures(tmp_path)["sensitivity_sac"]
    (legend,), (ax,) = figure.legends, figure.axes
    assert (legend.get_title().get_text(), get_texts(legend.texts)) == ("batch_size", ["64", "256", "1024"])
    points = [line.get_xydata().tolist() for line in ax.lines if len(line.get_xdata()) == len(alphas)]
    assert points == [[[alpha, batch_size + alpha] for alpha in alphas] for batch_size in batch_sizes]
    assert ax.get_ylim()[0] < 64 < 1025 < ax.get_ylim()[1]

    positions = ax.transLimits.transform(ax.transScale.transform([(x, 0) for x in (0, 1e-4, 1e-3, 1e-2)]))[:, 0]
    gaps = np.diff(positions)
    assert positions[0] > 0 and gaps[0] > 0.1
    assert gaps[1] == pytest.approx(gaps[2])
    assert get_texts(ax.get_xticklabels())[:2] == ["0", "10⁻⁴"]


def test_one_alpha_gives_no_sensitivity_figure(tmp_path):
    write_run(tmp_path / "a", gamma=0.9)
    write_run(tmp_path / "b", gamma=0.8)
    assert "sensitivity_sac" not in draw_figures(tmp_path)


def test_at_step_truncates_every_curve(tmp_path):
    write_study(write_run(tmp_path / "run", [1, 2, 3, 4]), [100, 200, 400], [0.1], np.random.default_rng(0))
    for name, figure in draw_figures(tmp_path, at_step=200).items():
        if not name.startswith(("scores", "critic_delta")):
            assert {line.get_xdata().max() for line in figure.axes[0].lines} == {200}, name
