"""The table of scores of each algorithm, in the layout of the paper's Table 1."""

import pandas as pd

from ..results import published, stats
from ..results.methods import Method, group_by_algorithm
from ..results.summary import Summary
from ..results.table import CELL_COLUMNS, Results
from .formatting import describe_return, describe_window, format_number, format_percent, format_seed_count
from .markup import Grid

MAX_HEADER_LENGTH = 100  # characters of the methods' labels
FOOTNOTES = {  # verdict: mark, text
    stats.NOISE: ("†", "Within the noise, by Welch's test or, over several environments, the delta method."),
    stats.TOO_FEW: ("‡", "Too few seeds to tell."),
    stats.UNEQUAL_LENGTHS: ("§", "No verdict: unequal lengths. --at-step must name a step that every run logged."),
    stats.UNDEFINED: ("*", "No verdict: a baseline's mean may be zero."),
}
MARKS = {verdict: mark for verdict, (mark, _) in FOOTNOTES.items()}


def create_method_column(label: str, envs: list[str], summary: Summary) -> list[str]:
    cells = {}
    for row in summary.cells[summary.cells["method"] == label].itertuples():
        cells[row.env] = format_number(row.mean) + (f" ± {format_number(row.std)}" if row.seeds > 1 else "")
        if pd.notna(row.baseline):
            cells[row.env] += f" ({format_percent(row.improvement, 0)}){MARKS.get(row.verdict, '')}"
    aggregate = summary.aggregate.set_index("method").loc[label]
    mean = ""
    if pd.notna(aggregate.baseline):
        mean = format_percent(aggregate.improvement, 2) + MARKS.get(aggregate.verdict, "")
        if aggregate.compared_tasks < len(envs):
            mean += f" ({aggregate.compared_tasks:.0f} of {len(envs)})"
    return [label, *(cells.get(env, "") for env in envs), mean]


def create_published_column(method: Method, envs: list[str], lengths: pd.Series) -> list[str] | None:
    """`lengths` has the method's median steps by environment."""
    cells = {}
    for env, steps in lengths.items():
        if score := published.find_published_score(method, str(env), steps):
            cells[env] = f"{score[0]} ± {score[1]}"
    if not cells:
        return None
    improvement = published.MEAN_IMPROVEMENT.get(method.alpha)
    mean = f"{improvement:+}%" if improvement and len(cells) == len(published.TABLE_1) else ""
    return ["published", *(cells.get(env, "") for env in envs), mean]


def create_score_table(methods: list[Method], results: Results, summary: Summary) -> tuple[Grid, str]:
    """Environments down and methods across, baselines first. Many methods go down instead."""
    labels = [method.label for method in methods]
    cells, aggregate = (frame[frame["method"].isin(labels)] for frame in (summary.cells, summary.aggregate))
    lengths = results.scores.groupby(CELL_COLUMNS)["steps"].median()
    envs = sorted(cells["env"].unique())
    baselines = list(cells["baseline"].dropna().unique())
    is_transposed = len(methods) > len(envs) and len("".join(labels)) > MAX_HEADER_LENGTH

    columns = [["Method" if is_transposed else "Environment", *envs, "Mean improvement"]]
    has_published = False
    for method in methods if len(baselines) > 1 else sorted(methods, key=lambda method: method.label not in baselines):
        columns.append(create_method_column(method.label, envs, summary))
        column = create_published_column(method, envs, lengths[method.label])
        if column and results.options.score == "training":
            columns.append(column)
            has_published = True
    if not baselines or (is_transposed and len(envs) == 1):
        columns = [column[:-1] for column in columns]

    caption = (
        f"{describe_return(results.options)} over the {describe_window(results.options)}: "
        f"mean ± sample standard deviation over {format_seed_count(cells['seeds'])}."
    )
    if len(baselines) == 1:
        caption += f" In parentheses, the improvement over {baselines[0]}."
    elif baselines:
        caption += " In parentheses, the improvement over α = 0.5 with the same settings."
    verdicts = {*cells["verdict"], *aggregate["verdict"]}
    caption += "".join(f" {mark} {text}" for verdict, (mark, text) in FOOTNOTES.items() if verdict in verdicts)
    if has_published:
        caption += f" Published: the BiVWAC paper's Table 1, {published.SEEDS} seeds, last 100,000 steps."
    return columns if is_transposed else list(zip(*columns, strict=True)), caption


def create_score_tables(results: Results, summary: Summary) -> list[tuple[Grid, str]]:
    """A (table, caption) for each algorithm."""
    groups = group_by_algorithm(results.methods.values())
    return [create_score_table(methods, results, summary) for methods in groups.values()]
