"""Environments for the tests of `sweep` and `evaluate`. Use them as `analysis_envs:Name-v0`."""

import os
import time

import gymnasium as gym
import numpy as np


class Echo(gym.Env):
    """Each reward is `scale` times the action, which lies in [2, 6], so a return shows what the policy sent."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(2, 6, (1,))

    def __init__(self, scale=1, render_mode=None):
        self.scale, self.render_mode, self.step_count = scale, render_mode, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(100, 1, 1), {}

    def step(self, action):
        self.step_count += 1
        # While the file that THROTTLE_FILE names exists, steps are slow, so a test can interrupt a run in progress.
        if self.step_count > 30 and os.path.exists(os.environ.get("THROTTLE_FILE", "")):
            time.sleep(0.2)
        return self.np_random.normal(100, 1, 1), self.scale * float(action[0]), False, False, {}

    def render(self):
        return np.full((16, 16, 3), 20 * self.step_count % 256, np.uint8)


gym.register("Echo-v0", Echo, max_episode_steps=10)
gym.register("Endless-v0", Echo)
