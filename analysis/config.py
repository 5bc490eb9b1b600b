"""The JSON files of a run directory, and which of their keys define a method."""

import json
from pathlib import Path
from typing import Any

from . import InputError

FORMATS = (1, 2)
IDENTITY_KEYS = ("algorithm", "alpha", "correction", "env_id", "seed")
# These record where and how a run was made or measured. They never define a method.
INCIDENTAL_KEYS = (
    "batched",
    "checkpoint_seconds",
    "compile",
    "device",
    "format",
    "preset",
    "run_dir",
    "run_id",
    "snapshot_frequency",
    "study",
    "threads",
    "track",
    "versions",
    "wandb_entity",
    "wandb_project_name",
)
# The settings that format 2 added, with the values that describe a format-1 run.
ADDED_SETTINGS = {
    "exp_name": None,
    "num_envs": 1,
    "env_kwargs": "{}",
    "final_alpha": None,
    "alpha_schedule_steps": None,
}
ADDED_SETTINGS_BY_ALGORITHM: dict[str, dict[str, Any]] = {
    "sac": {"gradient_steps": 1},
    "ppo": {"anneal_lr": False, "rescale_actions": False},
    "trpo": {"rescale_actions": False},
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must contain a JSON object")
    return content


def extract_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The entries of a config.json, of either format, that define its method besides IDENTITY_KEYS."""
    complete = ADDED_SETTINGS | ADDED_SETTINGS_BY_ALGORITHM.get(config["algorithm"], {}) | config
    return {key: value for key, value in complete.items() if key not in IDENTITY_KEYS + INCIDENTAL_KEYS}
