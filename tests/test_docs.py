"""The manual against the product: its links, its commands, and the figures on its results page."""

import importlib
import re
import shlex

import pandas as pd
import pytest
import tyro
from analysis_helpers import ROOT, read_results

import critic_compare
from analysis.__main__ import COMMANDS
from analysis.results.methods import Method
from analysis.results.stats import estimate_difference
from analysis.results.summary import summarize_results

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RESULTS_PAGE = (ROOT / "docs/results.md").read_text(encoding="utf-8").replace("−", "-")
COMMAND = re.compile(r"python (bivwac_\w+\.py|critic_compare\.py|-m analysis) ([^`\n]+)")


def read_prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def parse_command(program, argv):
    """Check a command's flags as its program does, and start nothing."""
    if program == "critic_compare.py":
        critic_compare.parse_args(critic_compare.import_script(argv[0]), argv[1:])
    elif program != "-m analysis":
        importlib.import_module(program.removesuffix(".py")).parse_args(argv)
    else:
        separator_index = argv.index("--") if "--" in argv else len(argv)
        args = tyro.cli(importlib.import_module(f"analysis.{COMMANDS[argv[0]][0]}").Args, args=argv[1:separator_index])
        if argv[separator_index + 1 :]:
            parse_command(f"bivwac_{getattr(args, 'algorithm', 'trpo')}_continuous.py", argv[separator_index + 1 :])


def test_programs_accept_every_documented_command():
    text = "\n".join(path.read_text(encoding="utf-8") for path in [*PAGES, *ROOT.glob("*.py")])
    commands = COMMAND.findall(text.replace("\\\n", " "))
    assert len(commands) > 40
    for program, flags in commands:
        parse_command(program, shlex.split(flags, comments=True))


def read_table(heading):
    """The body rows of the first table after a heading of the results page, as lists of cells."""
    section = RESULTS_PAGE.split(f"# {heading}\n")[1]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def format_score(row):
    return f"{row.mean:.0f} ± {row.std:.0f}"


def format_spread(values, digit_count):
    return f"{values.mean():.{digit_count}f} ± {values.std():.{digit_count}f}" if values.any() else "0"


def format_improvement(row):
    if pd.isna(row.baseline):
        return ""
    return f"{row.improvement:+.0f}% [{row.improvement_low:+.0f}, {row.improvement_high:+.0f}]"


def summarize_committed(pattern, window=100_000):
    return summarize_results(read_results(*(ROOT / "docs/results").glob(pattern), window=window))


def format_label(algorithm, cell):
    """From the text in a column of α, such as `0.5`, `0, corrected`, `1e-4, scheduled` or `0.5, approximate`."""
    suffix = "approximate" if "approximate" in cell else ""
    label = Method(algorithm, float(cell.split(",")[0]), "corrected" in cell, suffix=suffix).label
    return f"{label} alpha_schedule_steps=300000 final_alpha=0.5" if "scheduled" in cell else label


def read_grouped_table(heading, algorithm):
    """The remaining cells by first cell and method label. An empty first cell repeats the one above it."""
    rows, group = {}, None
    for group_cell, alpha_cell, *values in read_table(heading):
        group = group_cell or group
        rows[group, format_label(algorithm, alpha_cell)] = values
    return rows


@pytest.mark.parametrize(
    ("heading", "pattern", "window"),
    [("SAC on Ant-v4", "full_length/sac_*", 100_000), ("SAC on Hopper-v4", "sac_hopper_100k/*", 20_000)],
)
def test_sac_tables_match_the_committed_runs(heading, pattern, window):
    actual = {format_label("sac", row[0]): (row[1], row[-2]) for row in read_table(heading)}
    cells = summarize_committed(pattern, window).cells
    assert actual == {row.method: (format_score(row), format_improvement(row)) for row in cells.itertuples()}


def test_short_ant_table_matches_the_committed_runs():
    actual = read_grouped_table("At 300,000 steps", "sac")
    expected = {}
    for device, name in [("CPU", "sac_ant_300k"), ("GPU", "sac_ant_300k_gpu.csv")]:
        results = read_results(ROOT / "docs/results" / name, window=50_000)
        for row in summarize_results(results).cells.itertuples():
            seeds = sorted(results.scores.query("method == @row.method").seed.astype(int))
            assert seeds == list(range(seeds[0], seeds[-1] + 1))
            difference = f"{row.difference:+.0f} [{row.difference_low:+.0f}, {row.difference_high:+.0f}]"
            expected[device, row.method] = [
                f"{seeds[0]}–{seeds[-1]}",
                format_score(row),
                "" if pd.isna(row.baseline) else difference,
            ]
    assert actual == expected


def test_approximate_ant_curves_are_the_start_of_the_full_length_exports():
    actual = pd.read_csv(ROOT / "docs/results/sac_ant_300k/approximate.csv")
    paths = sorted(ROOT.glob("docs/results/full_length/sac_Ant*"))
    expected = pd.concat(pd.read_csv(path, usecols=actual.columns) for path in paths).query("step <= 300_000")
    expected = expected.assign(method=expected.method + " approximate", step=expected.step + -expected.step % 10_000)
    pd.testing.assert_frame_equal(actual, expected.reset_index(drop=True))


def test_ppo_table_matches_the_committed_runs():
    actual = read_grouped_table("PPO", "ppo")
    summary = summarize_committed("full_length/ppo_*")
    expected = {
        (row.env.removesuffix("-v4"), row.method): [format_score(row), format_improvement(row)]
        for row in summary.cells.itertuples()
    }
    for row in summary.aggregate.query("compared_tasks == 4").itertuples():
        expected["Mean of the four", row.method] = ["", format_improvement(row)]
    assert actual == expected


def test_untuned_hopper_score_matches_the_committed_runs():
    (row,) = summarize_committed("ppo_hopper_untuned.csv").cells.itertuples()
    assert f"general defaults score {format_score(row)}" in RESULTS_PAGE


@pytest.mark.parametrize(
    ("heading", "name", "first_step", "error_digits"),
    [
        ("PPO's critics on Ant-v4", "critic_ppo_ant.csv", 900_000, 3),
        ("SAC's critics on Hopper-v4", "critic_sac_hopper.csv", 20_000, 0),
    ],
)
def test_critic_tables_match_the_committed_measurements(heading, name, first_step, error_digits):
    digits = {"mse": error_digits, "bias": error_digits, "delta_mse": 2, "delta_variance": 2}
    rows = pd.read_csv(ROOT / "docs/results" / name).query(f"step >= {first_step}")
    seed_means = rows.groupby(["alpha", "seed"])[list(digits)].mean()
    expected = [
        [alpha, *(format_spread(seeds[column], digit_count) for column, digit_count in digits.items())]
        for alpha, seeds in seed_means.groupby("alpha")
    ]
    assert [[float(alpha), *cells] for alpha, *cells in read_table(heading)] == expected


def test_sparse_reward_table_matches_the_committed_runs():
    runs = dict(list(pd.read_csv(ROOT / "docs/results/sparse_runs.csv").groupby("method")))
    expected = []
    for name, variant in {"MSE": "0.5", "AVEC": "0", "AVEC, corrected": "0 corrected"}.items():
        rows = runs[f"trpo alpha={variant}"]
        counts = (f"{count} of {len(rows)}" for count in (sum(rows.goal_episodes > 0), sum(rows.goal_rate > 0.5)))
        score, visited = format_spread(rows.score, 1), format_spread(100 * rows.cells_visited, 1)
        interval = estimate_difference(rows.score.to_numpy(), runs["trpo alpha=0.5"].score.to_numpy())
        expected.append(
            [name, *counts, score, "" if name == "MSE" else "{:.1f} [{:.1f}, {:.1f}]".format(*interval), visited]
        )
    assert read_table("Sparse rewards") == expected


def test_committed_results_stay_small():
    assert sum(path.stat().st_size for path in ROOT.glob("docs/results/**/*.csv")) < 2e6
