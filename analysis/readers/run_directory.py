"""Read the run directories of the BiVWAC scripts and of the critic study."""

from pathlib import Path
from typing import Any

import pandas as pd

from .. import InputError
from ..config import FORMATS, IDENTITY_KEYS, extract_settings, read_json
from ..results.methods import Method
from .csv_log import parse_log
from .run import Run, has_reached

RUN_FILES = ("config.json", "progress.json", "episodes.csv", "evaluations.csv", "critics.csv", "gradients.csv")
REQUIRED_TYPES: dict[str, Any] = {"algorithm": str, "env_id": str, "alpha": int | float, "total_timesteps": int | float}
EPISODE_COLUMNS = ["step", "return", "length"]


def is_run_directory(directory: Path) -> bool:
    has_log = any((directory / name).exists() for name in ("episodes.csv", "progress.json"))
    return has_log and (directory / "config.json").exists()


def read_log(path: Path, numeric_columns: list[str], is_live: bool) -> pd.DataFrame | None:
    if not path.exists():
        return None
    log = parse_log(path.read_bytes(), path, numeric_columns, is_live)
    if log["step"].hasnans:
        log = log.dropna(how="all")  # a spreadsheet can append rows of empty cells
        if log["step"].hasnans:
            raise InputError(f"{path} has a row without a step")
    return log if log["step"].is_monotonic_increasing else log.sort_values("step", kind="stable")


def read_run_directory(directory: Path) -> Run:
    config = read_json(directory / "config.json")
    if config.get("format", 1) not in FORMATS:
        raise InputError(f"{directory} has format {config['format']}; this version reads formats up to {FORMATS[-1]}")
    if missing := [key for key in (*IDENTITY_KEYS, "total_timesteps") if key not in config]:
        raise InputError(f"{directory / 'config.json'} lacks {', '.join(missing)}")
    for key, expected_type in REQUIRED_TYPES.items():
        if not isinstance(config[key], expected_type):
            raise InputError(f"{directory / 'config.json'} has an invalid {key}: {config[key]!r}")
    progress = read_json(directory / "progress.json") if (directory / "progress.json").exists() else None
    is_live = progress is not None and not progress.get("finished")
    episodes = read_log(directory / "episodes.csv", EPISODE_COLUMNS, is_live)
    if episodes is None:
        episodes = pd.DataFrame(columns=EPISODE_COLUMNS, dtype=float)

    total_timesteps = config["total_timesteps"]
    finished = has_reached(episodes, total_timesteps) if progress is None else not is_live
    actual_length = (progress or {}).get("step", total_timesteps)
    return Run(
        source=str(directory),
        method=Method(config["algorithm"], config["alpha"], config["correction"]),
        env=config["env_id"],
        seed=str(config["seed"]),
        episodes=episodes,
        finished=finished,
        total_timesteps=total_timesteps,
        length_range=(min(total_timesteps, actual_length), actual_length) if finished else None,
        rollout_size=config.get("num_steps", 1) * config.get("num_envs", 1),
        env_count=config.get("num_envs", 1),
        settings=extract_settings(config),
        versions=config.get("versions", {}),
        evaluations=read_log(directory / "evaluations.csv", EPISODE_COLUMNS, is_live),
        critics=read_log(directory / "critics.csv", ["step", "alpha"], is_live),
        gradients=read_log(directory / "gradients.csv", ["step", "alpha"], is_live),
    )
