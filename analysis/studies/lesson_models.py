"""The two toy problems of the lesson: a fit with a model that is too small, and Q-learning on a short chain."""

from collections.abc import Sequence

import numpy as np
import torch

from bivwac_sac_continuous import bivwac_correction, bivwac_loss

ACTIONS = np.linspace(0, 1, 201)
REWARDS = (1.0, 1.0, 1.0, 1.0, 3.0)  # of either action in each state of the chain; the last state is full speed
STEP, FALL = 0, 1
LEARNING_RATE, TAU = 2.0, 0.1


def create_toy_target(level: float) -> np.ndarray:
    """The value of each action in one state: a hill of height 1 on top of `level`."""
    return level + np.exp(-(((ACTIONS - 0.3) / 0.5) ** 2))


def create_toy_features(intercept: bool) -> np.ndarray:
    """A parabola. Without the intercept it is pinned to 0 at a = 0, so its level costs it some of its shape."""
    return ACTIONS[:, None] ** np.array([0, 1, 2] if intercept else [1, 2])


def fit_linear_model(features: np.ndarray, target: np.ndarray, alpha: float) -> np.ndarray:
    """The predictions of the linear model with the least loss. If several tie, the one with the smallest weights."""

    def apply_loss_weights(columns: np.ndarray) -> np.ndarray:
        # The loss is the mean square of the weighted residuals, so the fit is ordinary least squares.
        mean = columns.mean(0)
        return np.sqrt(alpha) * mean + np.sqrt(1 - alpha) * (columns - mean)

    return features @ np.linalg.lstsq(apply_loss_weights(features), apply_loss_weights(target))[0]


def compute_bellman_targets(q: torch.Tensor, gamma: float, terminate: bool) -> torch.Tensor:
    """The Bellman targets of a table [..., state, action].

    A step leads to the next state, or stays in the last. A fall ends the episode, or else leads back to the first.
    """
    value = q.amax(-1)
    after_step = torch.cat([value[..., 1:], value[..., -1:]], -1)
    after_fall = value[..., :1].expand_as(value) * (not terminate)
    return q.new_tensor(REWARDS)[:, None] + gamma * torch.stack([after_step, after_fall], -1)


def compute_true_q(gamma: float, terminate: bool) -> np.ndarray:
    """Value iteration."""
    q = torch.zeros(len(REWARDS), 2, dtype=torch.float64)
    while ((updated := compute_bellman_targets(q, gamma, terminate)) - q).abs().max() > 1e-9:
        q = updated
    return q.numpy()


def learn_chain(
    critics: Sequence[tuple[float, bool]], updates: int, gamma: float, terminate: bool, first_value: float
) -> np.ndarray:
    """Train a table for each (α, corrected) as SAC trains a critic, but by gradient descent on all transitions at once.

    Returns the values that an actor would see, [update, critic, state, action].
    """
    alpha, corrected = torch.tensor(critics, dtype=torch.float64).unbind(1)
    q = torch.full((len(critics), 2 * len(REWARDS)), first_value, dtype=torch.float64, requires_grad=True)
    target_q, history = q.detach().clone(), []
    for _ in range(updates):
        target = compute_bellman_targets(target_q.unflatten(1, (-1, 2)), gamma, terminate).flatten(1)
        (gradient,) = torch.autograd.grad(bivwac_loss(q, target, alpha).sum(), q)
        with torch.no_grad():
            correction = corrected * bivwac_correction(q, target, alpha)
            q -= LEARNING_RATE * gradient
            value = q + correction[:, None]
            target_q.lerp_(value, TAU)
        history.append(value)
    return torch.stack(history).unflatten(2, (-1, 2)).numpy()
