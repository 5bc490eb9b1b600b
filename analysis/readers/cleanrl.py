"""Read CleanRL's TensorBoard directories."""

import re
from pathlib import Path

import pandas as pd

from .. import InputError
from ..results.methods import Method, parse_value
from .events import read_events
from .run import UNKNOWN_ENV, Run, has_reached

RETURN_TAG, LENGTH_TAG = "charts/episodic_return", "charts/episodic_length"
SETTINGS_TAG = "hyperparameters/text_summary"
DIRECTORY_NAME = re.compile(r"(?P<env_id>.+?)__(?P<exp_name>.+)__(?P<seed>\d+)__\d+")
INCIDENTAL_KEY = re.compile(
    r"env_id|exp_name|seed|cuda|torch_deterministic|track|wandb_.*|capture_video|.*_model|hf_.*"
    r"|num_iterations"  # derived from total_timesteps
)


def parse_count(config: dict[str, str], key: str, default: int, directory: Path) -> int:
    try:
        return int(float(config.get(key, default)))
    except ValueError:
        raise InputError(f"{directory} records {key} as {config[key]!r}, which is not a number") from None


def read_cleanrl(directory: Path) -> Run | None:
    """The run in a directory's event files, or None if they contain no episodes."""
    scalars, texts = read_events(directory)
    returns = [(step, value) for tag, step, value in scalars if tag == RETURN_TAG]
    lengths = [value for tag, _, value in scalars if tag == LENGTH_TAG]
    if not returns:
        return None
    episodes = pd.DataFrame(returns, columns=["step", "return"])
    if len(lengths) == len(episodes):
        episodes["length"] = lengths
    episodes = episodes.sort_values("step", kind="stable")

    name = DIRECTORY_NAME.fullmatch(directory.resolve().name)
    config = name.groupdict() if name else {}
    config.update(re.findall(r"^\|(\w+)\|(.*)\|$", texts.get(SETTINGS_TAG, ""), re.MULTILINE)[1:])  # [0] is the header
    env_count = parse_count(config, "num_envs", 1, directory)
    requested_length = actual_length = parse_count(config, "total_timesteps", 0, directory)
    if "num_steps" in config:  # on-policy scripts count transitions, and stop after the last whole rollout
        actual_length -= requested_length % max(parse_count(config, "num_steps", 1, directory) * env_count, 1)
    elif not config.get("exp_name", "").startswith("ppo"):  # off-policy scripts count vector steps
        episodes["step"] *= env_count
        requested_length = actual_length = requested_length * env_count
    finished = has_reached(episodes, actual_length) if requested_length else None
    return Run(
        source=str(directory),
        method=Method(config.get("exp_name", directory.resolve().name)),
        env=config.get("env_id", UNKNOWN_ENV),
        seed=config.get("seed", str(directory)),
        episodes=episodes,
        finished=finished,
        total_timesteps=actual_length or None,
        length_range=(actual_length, requested_length) if finished else None,
        # CleanRL's "alpha" is SAC's temperature, not the BiVWAC weight.
        settings={
            "ent_coef" if key == "alpha" else key: parse_value(value)
            for key, value in config.items()
            if not INCIDENTAL_KEY.fullmatch(key)
        },
    )
