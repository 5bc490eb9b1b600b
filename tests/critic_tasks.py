"""Environments for the critic study's tests. Use them as `--env-id critic_tasks:Name-v0`."""

import multiprocessing
import os
import random
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

A, B, NOISE, ACTION_COST, BOUND = 0.9, 0.5, 0.2, 0.3, 100.0


def is_worker():
    return multiprocessing.parent_process() is not None


class Linear(gym.Env):
    """x' = A·x + B·u + NOISE·w, with the reward -(x² + ACTION_COST·u²). It terminates when |x| exceeds `limit`."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, bound=1.0, limit=np.inf):
        self.action_space, self.limit = spaces.Box(-bound, bound, (1,)), limit

    def sample_noise(self):
        return self.np_random.normal()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = 0.5 * self.sample_noise(), 0
        return np.array([self.x]), {}

    def step(self, action):
        u = float(action[0])
        reward = -(self.x**2 + ACTION_COST * u**2)
        self.x = A * self.x + B * u + NOISE * self.sample_noise()
        self.time += 1
        return np.array([self.x]), reward, abs(self.x) > self.limit, False, {}


class LegacyNoise(Linear):
    def sample_noise(self):
        return self.np_random.randn()  # a Generator has no such method

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.RandomState(seed)
        return super().reset()


class GlobalNoise(Linear):
    def sample_noise(self):
        return (np.random.randn() + random.gauss(0, 1) + torch.randn(()).item()) / 3**0.5


class HiddenState(Linear):
    """Part of its state is in another object, as with a simulator other than MuJoCo."""

    def reset(self, *, seed=None, options=None):
        self.engine = SimpleNamespace(heat=0)
        return super().reset(seed=seed)

    def step(self, action):
        self.engine.heat += 1
        return super().step(action + self.engine.heat / 10)


class Monitored(Linear):
    """Holds a non-daemon thread and a file in `directory`/open until `close`. In a worker, `fault` can occur.

    While `directory`/slow exists, each worker's steps after its 200th are slow, and it writes its process id there.
    """

    worker_step_count = 0

    def __init__(self, directory, fault=None):
        if fault == "construction" and is_worker():
            raise ConnectionError("the simulator has no free licence")
        super().__init__()
        self.directory, self.fault, self.closed = Path(directory), fault, threading.Event()
        self.marker = self.directory / "open" / f"{os.getpid()}-{id(self)}"
        self.marker.parent.mkdir(exist_ok=True)
        self.marker.touch()
        threading.Thread(target=self.closed.wait, args=[900]).start()

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if is_worker():
            Monitored.worker_step_count += 1
            if self.fault == "exception":
                raise ConnectionError("the simulator disconnected")
            if self.fault == "reward":
                reward = np.nan
            if self.fault == "output":
                print("a line from the simulator", flush=True)
            if Monitored.worker_step_count > 200 and (self.directory / "slow").exists():
                (self.directory / "slow" / str(os.getpid())).touch()
                time.sleep(0.1)
        return obs, reward, *rest

    def close(self):
        self.marker.unlink(missing_ok=True)
        self.closed.set()


class Countdown(gym.Env):
    """The observation is the number of remaining steps, each with `reward`. So it determines the state's value."""

    observation_space, action_space = spaces.Box(0, 20, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, reward=1.0):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining = 9
        return np.float32([self.remaining]), {}

    def step(self, action):
        self.remaining -= 1
        return np.float32([self.remaining]), self.reward, self.remaining == 0, False, {}


class Bandit(Countdown):
    """One step, whose reward is 10 plus the action."""

    def __init__(self):
        self.action_space = spaces.Box(-np.inf, np.inf, (1,))

    def step(self, action):
        return np.float32([0]), 10 + float(action[0]), True, False, {}


gym.register("Terminating-v0", Linear, max_episode_steps=15, kwargs={"limit": 1})
gym.register("Countdown-v0", Countdown, max_episode_steps=6)
gym.register("Bandit-v0", Bandit)
for env_class in (Linear, *Linear.__subclasses__()):
    gym.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=15)
