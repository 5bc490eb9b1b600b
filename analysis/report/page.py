"""The text of report.md."""

from typing import Any

from ..results import stats
from ..results.summary import CENTRES, Summary
from ..results.table import Results
from .formatting import format_interval, format_percent
from .markup import Grid, escape_markdown, format_markdown_table
from .output import TITLE

CENTRE_HEADERS = ["Mean", "Median", "Interquartile mean"]
INTERVAL_METHODS = [
    ["Quantity", "Interval"],
    ["Mean, and the bands and bars of means in figures", "Student's t; over several environments, Welch–Satterthwaite"],
    ["Difference, and the verdict on one environment", "Welch's t"],
    ["Improvement on one environment", "Fieller's; none if the baseline's mean may be zero"],
    ["Mean improvement, and the verdict over environments", "Delta method with Welch–Satterthwaite's t"],
    ["Median, interquartile mean, probability", f"Percentile bootstrap, {stats.RESAMPLE_COUNT:,} resamples"],
]


def describe_comparison(row: Any, scope: str) -> str:
    method, baseline = row.method, row.baseline
    if row.verdict == stats.UNEQUAL_LENGTHS:
        return f"{scope}, {method} and {baseline} have unequal lengths and get no verdict."
    claim = {
        stats.BETTER: f"{method} is better than {baseline}",
        stats.WORSE: f"{method} is worse than {baseline}",
        stats.NOISE: f"the difference between {method} and {baseline} is within the noise",
        stats.TOO_FEW: f"there are too few seeds, under {stats.MIN_SEEDS}, to tell {method} from {baseline}",
        stats.UNDEFINED: f"{method} gets no verdict, as a mean of {baseline} may be zero",
    }[row.verdict]
    estimates = [f"difference {format_interval(row, 'difference')}"] if "difference" in row._fields else []
    estimates.append(f"improvement {format_interval(row, 'improvement', format_percent)}")
    estimates.append(f"probability {format_interval(row, 'probability')}")
    return f"{scope}, {claim}: {', '.join(estimates)}."


def format_list(sentences: list[str]) -> str:
    return "\n".join(f"- {escape_markdown(sentence)}" for sentence in sentences)


def format_comparisons(summary: Summary) -> list[str]:
    sentences = []
    for aggregate in summary.aggregate.dropna(subset="baseline").itertuples():
        cells = summary.cells[summary.cells["method"] == aggregate.method].dropna(subset="baseline")
        if len(cells) > 1:
            sentences.append(describe_comparison(aggregate, f"Over {len(cells)} environments"))
        sentences += [describe_comparison(row, f"On {row.env}") for row in cells.itertuples()]
    if not sentences:
        return ["No method shares an environment with its algorithm at α = 0.5. `--baseline` names another baseline."]
    return [
        "The improvement is the difference of the means, as a share of the baseline's absolute mean. The probability "
        "is that of a run beating a run of the baseline. A difference is within the noise when its interval contains "
        "zero. There is no correction for multiple comparisons.",
        format_list(sentences),
    ]


def format_centres(summary: Summary) -> list[str]:
    rows = [
        [row.method, row.env, str(row.seeds), *(format_interval(row, name) for name in CENTRES)]
        for row in summary.cells.itertuples()
    ]
    blocks = [
        "## Each environment",
        format_markdown_table([["Method", "Environment", "Seeds", *CENTRE_HEADERS], *rows]),
    ]
    if summary.cells["env"].nunique() > 1:
        rows = [
            [row.method, str(row.tasks), *(format_interval(row, name) for name in CENTRES)]
            for row in summary.aggregate.itertuples()
        ]
        blocks += [
            "## Over all environments",
            "Each environment's scores are scaled from 0, its worst run in this report, to 1, its best. The intervals "
            "cover the variation between seeds, not between environments. Compare only methods that ran on the same "
            "environments.",
            format_markdown_table([["Method", "Environments", *CENTRE_HEADERS], *rows]),
        ]
    return blocks


def format_page(results: Results, summary: Summary, tables: list[tuple[Grid, str]], captions: dict[str, str]) -> str:
    """`captions` maps the file name of each figure to its caption."""
    blocks = [
        TITLE,
        f"{len(results.scores)} runs count; scores.csv lists them. Square brackets hold 95% intervals over seeds, by "
        "the methods under [Intervals](#intervals).",
    ]
    if results.notes:
        blocks += ["## Read this first", format_list(results.notes)]
    blocks.append("## Table 1")
    for grid, caption in tables:
        blocks += [format_markdown_table(grid), escape_markdown(caption)]
    blocks += ["## Against the baseline", *format_comparisons(summary), *format_centres(summary)]
    blocks += [
        "## Intervals",
        format_markdown_table(INTERVAL_METHODS),
        "With few seeds the bootstrap's intervals are too narrow, so no verdict uses them.",
        "## Figures",
    ]
    for name, caption in captions.items():
        blocks += [f"![]({name})", escape_markdown(caption)]
    return "\n\n".join(blocks) + "\n"
