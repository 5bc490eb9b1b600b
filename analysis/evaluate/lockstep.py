"""Play episodes side by side with one forward pass per step. A forward pass costs several steps of a simulator."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from ..scripts import Script, ScriptArgs
from .episodes import Episode, open_env, validate_return

if TYPE_CHECKING:
    import gymnasium as gym
    from torch import nn

MAX_ENV_COUNT = 16


def supports_lockstep(env: "gym.Env") -> bool:
    """Only Gymnasium's own environments are known to allow many instances in one process."""
    is_flat = len(env.observation_space.shape or ()) == len(env.action_space.shape or ()) == 1
    return is_flat and type(env.unwrapped).__module__.startswith("gymnasium.")


def play_in_lockstep(
    script: Script, args: ScriptArgs, path: Path, first_env: "gym.Env", episode_count: int
) -> list[Episode]:
    """The episodes that `first_env` would play in sequence under the mean action, up to rounding."""
    module, _, _ = script.load_policy_module(path)
    with contextlib.ExitStack() as stack:
        envs = [first_env]
        for _ in range(min(episode_count, MAX_ENV_COUNT) - 1):
            envs.append(stack.enter_context(open_env(script, args, seed=0)))
            envs[-1].np_random = first_env.np_random  # shared, so the resets draw the sequence's initial states
        episodes: list[Episode] = []
        while len(episodes) < episode_count:
            episodes += play_batch(module, envs[: episode_count - len(episodes)])
    return episodes


def play_batch(module: "nn.Module", envs: "list[gym.Env]") -> list[Episode]:
    """One episode in each environment."""
    import numpy as np
    import torch

    observations = {index: env.reset()[0] for index, env in enumerate(envs)}  # of the unfinished episodes
    returns, lengths = [0.0] * len(envs), [0] * len(envs)
    noise = torch.zeros(len(envs), *envs[0].action_space.shape or ())
    while observations:
        with torch.inference_mode():
            actions = module(torch.from_numpy(np.array([*observations.values()])), noise[: len(observations)]).numpy()
        for index, action in zip(list(observations), actions, strict=True):
            observations[index], reward, terminated, truncated, _ = envs[index].step(action)
            returns[index] = validate_return(returns[index] + float(reward))
            lengths[index] += 1
            if terminated or truncated:
                del observations[index]
    return list(map(Episode, returns, lengths))
