"""Load a saved policy through its script, and play episodes with it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from .. import InputError
from ..scripts import Algorithm, Script, ScriptArgs, keep_environment_traceback, load_script

if TYPE_CHECKING:
    import gymnasium as gym

DEFAULT_EPISODE_COUNT, DEFAULT_SEED = 10, 0
DEFAULT_TIME_LIMIT = 10_000  # steps, for an environment that has no limit of its own

Policy = Callable[[Any], Any]


class Episode(NamedTuple):
    episode_return: float
    length: int


def read_policy_config(path: Path) -> dict[str, Any]:
    """The configuration in a policy file, which names the algorithm whose script can load it."""
    import torch

    if not path.is_file():
        raise InputError(f"{path} does not exist")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        config, _ = saved["config"], saved["actor"]
        if config["algorithm"] in get_args(Algorithm):
            return config
    except (KeyError, TypeError, IndexError):
        pass
    except Exception as error:  # a damaged file fails in many ways
        raise InputError(f"{path} is damaged, or is not a saved policy ({type(error).__name__})") from None
    raise InputError(f"{path} is not the policy.pt of a run, nor a snapshot")


def get_source_hash(config: Mapping[str, Any]) -> str:
    """The hash of the script that trained a run. A run without one counts as the installed script's."""
    return config.get("script_sha256") or load_script(config["algorithm"]).SCRIPT_SHA256


def load_policy(script: Script, path: Path, deterministic: bool) -> Policy:
    """The script's `load_policy`, which rejects another `Actor` by the reference action in the file."""
    import torch

    torch.set_num_threads(1)
    try:
        with keep_environment_traceback():
            return script.load_policy(path, deterministic)
    except script.ConfigurationError as error:
        is_other_actor = isinstance(error.__cause__, RuntimeError | AssertionError) and "Actor" in str(error)
        raise InputError(f"{error}{'. Name the script that trained it with --script' * is_other_actor}") from None


def validate_policy(script: Script, path: Path, config: Mapping[str, Any]) -> str:
    """Reject a policy that `script` would play through another network. Return a note if only other code differs."""
    if get_source_hash(config) == script.SCRIPT_SHA256:
        return ""
    if "reference" not in script.read_file(path, "actor"):
        raise InputError(f"{path} has format 1, which cannot be checked against an edited Actor. Omit --script")
    load_policy(script, path, deterministic=True)
    return (
        f"{path} was trained by another source than {script.__file__}, whose Actor gives the same actions. "
        "If that source changes the environment, name it with --script."
    )


def validate_spaces(script: Script, args: ScriptArgs, path: Path) -> None:
    """Reject an environment that the script does not support, or whose spaces have changed since training."""
    from gymnasium.spaces import flatdim

    with keep_environment_traceback():
        script.validate_env(args)
        load_policy(script, path, deterministic=True)
        _, observation_space, action_shape = script.load_policy_module(path)
        with script.make_env(args) as env:
            actual = flatdim(env.observation_space), env.action_space.shape
    if actual != (expected := (flatdim(observation_space), tuple(action_shape))):
        raise InputError(
            f"{path} does not fit {args.env_id}: (observation size, action shape) is {expected} in the policy "
            f"and {actual} in the environment"
        )


@contextlib.contextmanager
def open_env(script: Script, args: ScriptArgs, seed: int, **options: Any) -> "Iterator[gym.Env]":
    """The run's environment with a time limit. `seed` fixes it and the global generators, which sampling uses."""
    from gymnasium.wrappers import TimeLimit

    script.seed_global_rngs(seed)
    with keep_environment_traceback():
        env = script.make_env(args, **options)
    with env:
        with keep_environment_traceback():
            env.reset(seed=seed)
        yield env if env.spec and env.spec.max_episode_steps else TimeLimit(env, DEFAULT_TIME_LIMIT)


def validate_return(episode_return: float) -> float:
    if not math.isfinite(episode_return):
        raise FloatingPointError(f"the environment returned a non-finite reward: the return is {episode_return}")
    return episode_return


@keep_environment_traceback()
def play_episode(env: "gym.Env", policy: Policy, on_step: Callable[[int], None] | None = None) -> Episode:
    """Play one episode. `on_step` is called before each step, with the step's index."""
    import numpy as np
    import torch

    obs, _ = env.reset()
    episode_return, length, is_done = 0.0, 0, False
    while not is_done:
        if on_step:
            on_step(length)
        with torch.inference_mode():
            action = policy(obs)
        obs, reward, terminated, truncated, _ = env.step(action)
        episode_return = validate_return(episode_return + float(np.asarray(reward).item()))
        length += 1
        is_done = terminated or truncated
    return Episode(episode_return, length)
