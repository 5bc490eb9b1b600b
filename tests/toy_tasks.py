"""Tiny environments, each with one property that a test needs. Use them as `--env-id toy_tasks:Name-v0`."""

import os
import random
import threading

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


class Drift(gym.Env):
    """A noisy point that the action pushes. Episodes end both ways: by leaving the box, and by the time limit."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def __init__(self, action_space=None, observation_space=None):
        self.action_space = action_space or spaces.Box(-1, 1, (2,))
        self.observation_space = observation_space or self.observation_space
        self.received = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.normal(0, 0.3, 3)
        return self.observe(), {}

    def observe(self):
        return self.state  # the same array each time, as some real environments do

    def step(self, action):
        assert self.action_space.contains(action)
        self.received.append(action)
        self.state += self.np_random.normal(0, 0.3, 3) + 0.1 * np.tanh(action).mean()
        return self.observe(), 5 - self.state[0] ** 2, abs(self.state[0]) > 1, False, {}


class Tape(Drift):
    """Ignores the action, so that two implementations see exactly the same data."""

    def step(self, action):
        obs, *rest = super().step(0 * action)
        return obs.copy(), *rest


class Nested(Drift):
    def observe(self):
        return {"position": self.state[:2], "side": int(self.state[2] > 0)}


class Unrepeatable(Drift):
    def observe(self):
        return self.state + np.random.default_rng().normal(0, 1e-3)


class Faulty(Drift):
    """Goes wrong on its 100th step, in the way that the variable FAULT names."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        fault = os.environ.get("FAULT") if len(self.received) == 100 else None
        rewards = {"reward": np.inf, "loss": 1e30}
        return obs * np.nan if fault == "observation" else obs, rewards.get(fault, reward), *rest


class Clock(gym.Env):
    """Pays 1 a step for ever. The observation counts the episode's steps, in units of `tick`."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, tick, ends_at=None):
        self.tick, self.ends_at = tick, ends_at

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time * self.tick]), 1.0, self.time == self.ends_at, False, {}


IMAGE = spaces.Box(0, 255, (8, 8, 3), np.uint8)
NESTED = spaces.Dict(position=spaces.Box(-np.inf, np.inf, (2,), np.float64), side=spaces.Discrete(2))
for name, env_class, options in [
    ("Drift", Drift, {}),
    ("Tape", Tape, {}),
    ("Faulty", Faulty, {}),
    ("Unrepeatable", Unrepeatable, {}),
    ("Nested", Nested, {"observation_space": NESTED}),
    ("Image", Drift, {"observation_space": IMAGE}),
    ("NestedImage", Drift, {"observation_space": spaces.Dict(camera=IMAGE)}),
    ("Offset", Drift, {"action_space": spaces.Box(np.float32([2, -10]), np.float32([5, 0]))}),
    ("Matrix", Drift, {"action_space": spaces.Box(-1, 1, (2, 2), np.float64)}),
    ("Unbounded", Drift, {"action_space": spaces.Box(-np.inf, np.inf, (2,))}),
    ("Integer", Drift, {"action_space": spaces.Box(0, 5, (2,), np.int64)}),
]:
    gym.register(f"{name}-v0", env_class, max_episode_steps=15, kwargs=options)
gym.register("Clock-v0", Clock, max_episode_steps=5, kwargs={"tick": 1})
gym.register("EndsOnTime-v0", Clock, max_episode_steps=5, kwargs={"tick": 1, "ends_at": 5})
gym.register("Constant-v0", Clock, max_episode_steps=5, kwargs={"tick": 0})


class Target(gym.Env):
    """Rewards an action near 0.5 in the first dimension and -0.5 in the second, as fractions of its bounds."""

    observation_space = spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, low=(-1, -1), high=(1, 1)):
        self.action_space = spaces.Box(np.float32(low), np.float32(high))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 1), {}

    def step(self, action):
        low, high = self.action_space.low, self.action_space.high
        distance = 2 * (action - low) / (high - low) - 1 - [0.5, -0.5]
        return self.np_random.uniform(-1, 1, 1), -(distance @ distance), False, False, {}


class LegacyRng(Drift):
    """Its np_random is a RandomState, as in Shimmy's DeepMind Control environments."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.RandomState(seed)
        return super().reset()


class GlobalRng(Drift):
    """Draws from the three global generators, in `reset` and in `step`."""

    def observe(self):
        return self.state + 0.1 * np.array([np.random.rand(), random.random(), torch.rand(()).item()])


class NeedsClose(Drift):
    """Holds a non-daemon thread until `close`, so a process that leaves one open cannot exit."""

    open_count = 0

    def __init__(self, **options):
        super().__init__(**options)
        NeedsClose.open_count += 1
        self.closed = threading.Event()
        threading.Thread(target=self.closed.wait, args=[900]).start()

    def close(self):
        NeedsClose.open_count -= not self.closed.is_set()
        self.closed.set()


class Raising(NeedsClose):
    def step(self, action):
        if len(self.received) == 50:
            raise ConnectionError("the simulator disconnected")
        return super().step(action)


class OldReset(NeedsClose):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class SeedlessReset(NeedsClose):
    def reset(self):
        return super().reset()


class OldStep(NeedsClose):
    def step(self, action):
        obs, reward, terminated, _, info = super().step(action)
        return obs, reward, terminated, info


class WrongShape(NeedsClose):
    observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float64)


class Verbose(Drift):
    def step(self, action):
        print("a line from the simulator")
        return super().step(action)


for env_class in (Target, LegacyRng, GlobalRng, NeedsClose, *NeedsClose.__subclasses__(), Verbose):
    gym.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=15)
