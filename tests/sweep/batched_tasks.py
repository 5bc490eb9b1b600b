"""Environments for the batched job. Use them as `--env-id batched_tasks:Name-v0`."""

import os
import random
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from toy_tasks import Drift


class Normals(Drift):
    """Draws an odd number of normal values from the global generators, which produce them in pairs."""

    def observe(self):
        return self.state + 0.1 * np.array([np.random.randn(), random.gauss(), torch.randn(()).item()])


class Failing(Drift):
    """With seed 2, fails on its 50th step in the way that `fault` names. It leaves a file when it is closed."""

    def __init__(self, fault, marker_directory=None):
        super().__init__()
        self.fault, self.marker_directory = fault, marker_directory

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if len(self.received) == 50 and self.np_random_seed == 2:
            if self.fault == "exception":
                raise ConnectionError("the simulator disconnected")
            if self.fault == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            reward = 1e30
        return obs, reward, *rest

    def close(self):
        if self.marker_directory and len(self.received) > 10:
            Path(self.marker_directory, f"closed-{self.fault}-{self.np_random_seed}").touch()


for env_class in (Normals, Failing):
    gym.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=15)
