"""The lesson's Hopper runs as two small tables, so that their figure can be redrawn without the runs."""

from pathlib import Path

import pandas as pd

from .. import InputError
from ..readers import read_runs
from ..readers.events import read_scalars
from ..report.markup import encode_csv
from ..results.scores import ScoreOptions, is_in_window
from ..results.table import RUN_COLUMNS, Results, build_results, load_results
from .output import RETURNS_TABLE, VALUES_TABLE

COMMITTED_RESULTS = Path(__file__).resolve().parents[2] / "docs" / "results"
OPTIONS = ScoreOptions(window=5_000)
RETURN_BIN_STEPS, VALUE_INTERVAL = 500, 1000


def downsample_returns(episodes: pd.DataFrame) -> pd.DataFrame:
    """Means over RETURN_BIN_STEPS steps, followed by every episode that enters the score."""
    episodes = episodes[["step", "return"]]
    is_scored = is_in_window(episodes["step"], OPTIONS.window)
    means = episodes[~is_scored].groupby(episodes["step"] // RETURN_BIN_STEPS).mean()
    return pd.concat([means, episodes[is_scored]]).astype({"step": int}).round(2)


def read_critic_level(directory: Path) -> pd.DataFrame:
    """The first twin's mean prediction plus the correction, every VALUE_INTERVAL steps."""
    scalars = read_scalars(directory)
    corrections = {step: value for tag, step, value in scalars if tag == "critic/correction"}
    rows = [
        (step, round(value + corrections[step], 2))
        for tag, step, value in scalars
        if tag == "losses/qf1_values" and step % VALUE_INTERVAL == 0 and step in corrections
    ]
    if not rows:
        raise InputError(f"{directory} is not a SAC run that trained beyond its --learning-starts")
    return pd.DataFrame(rows, columns=["step", "value"])


def encode_tables(runs_directory: Path) -> dict[str, bytes]:
    runs = {run.source: run for run in read_runs([runs_directory], []) if not run.is_csv}
    if unfinished := [source for source, run in runs.items() if not run.finished]:
        raise InputError(f"{unfinished[0]} is not a finished run directory")
    scores = build_results(runs.values(), OPTIONS, []).scores
    keys = dict(zip(scores["source"], scores[RUN_COLUMNS].itertuples(index=False, name=None), strict=True))
    tables = {
        RETURNS_TABLE: {key: downsample_returns(runs[source].episodes) for source, key in keys.items()},
        VALUES_TABLE: {key: read_critic_level(Path(source)) for source, key in keys.items()},
    }
    return {
        name: encode_csv(pd.concat(frames, names=RUN_COLUMNS).reset_index(RUN_COLUMNS))
        for name, frames in tables.items()
    }


def load_tables(directory: Path) -> tuple[Results, pd.DataFrame]:
    """The scores and curves, and the critics' levels."""
    if not (directory / RETURNS_TABLE).exists():
        raise InputError(
            f"{directory / RETURNS_TABLE} is missing; run this in a clone of the repository, or pass --runs"
        )
    return load_results([directory / RETURNS_TABLE], OPTIONS), pd.read_csv(directory / VALUES_TABLE)
