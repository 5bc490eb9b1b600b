"""The critic study's estimators, against closed forms and hand calculation."""

import json
import math

import numpy as np
import pytest
import torch
from critic_tasks import ACTION_COST, BOUND, NOISE, A, B
from support import CLEANUP, ppo, sac

import critic_compare
from critic_compare import ROLLOUT_ENV_COUNT, PolicySnapshot

GAMMA, GAIN, SIGMA, TEMPERATURE, HORIZON = 0.7, -0.6, 0.5, 0.4, 30  # the policy is u = GAIN·x + SIGMA·noise


def compute_value(x, bonus=0.0):
    """V(x) = -p·x² + c solves the Bellman equation, where `bonus` is added to each reward."""
    p = (1 + ACTION_COST * GAIN**2) / (1 - GAMMA * (A + B * GAIN) ** 2)
    c = (bonus - ACTION_COST * SIGMA**2 - GAMMA * p * ((B * SIGMA) ** 2 + NOISE**2)) / (1 - GAMMA)
    return -p * x**2 + c


def compute_soft_q(x, u):
    entropy = 0.5 * math.log(2 * math.pi * math.e * (SIGMA / BOUND) ** 2)  # of the action in [-1, 1]
    mean_square = (A * x + B * u) ** 2 + NOISE**2
    return -(x**2 + ACTION_COST * u**2) + GAMMA * compute_value(np.sqrt(mean_square), TEMPERATURE * entropy)


def build_linear_weights(script, gain, offset, std):
    """The weights of an actor whose mean is gain·obs + offset, since x = relu(x) - relu(-x)."""
    actor = script.Actor(script.Args(hidden_size=2), 1, 1).requires_grad_(False)
    for param in actor.parameters():
        param.zero_()
    first, second, last = actor.net[::2]
    first.weight[:, 0], second.weight[:] = torch.tensor([1, -1]), torch.eye(2)
    last.weight[0], last.bias[0] = torch.tensor([gain, -gain]), offset
    (last.bias[1] if script is sac else actor.log_std).fill_(math.log(std))
    return actor.state_dict()


def create_simulator(script, env_name, snapshot, gamma=GAMMA, **env_kwargs):
    options = {"env_id": f"critic_tasks:{env_name}-v0", "env_kwargs": json.dumps(env_kwargs), "gamma": gamma}
    args = script.Args(**options, hidden_size=2, **({} if script is sac else {"activation": "relu"}))
    envs = [CLEANUP.enter_context(critic_compare.open_rollout_env(script, args)) for _ in range(ROLLOUT_ENV_COUNT)]
    simulator = critic_compare.Simulator(script, args, envs, check_cancelled=lambda: None)
    simulator.load_snapshot(snapshot)
    return simulator


def create_probe(**attribute):
    return {"simulator": {"attributes": attribute}, "obs": np.float64([*attribute.values()])}


def sample_linear_quadratic_returns(script, env_name, state_count, rollout_count):
    """The Monte-Carlo returns [states, rollouts], and the exact values."""
    rng = np.random.default_rng(0)
    ppo.seed_global_rngs(0)
    x, u = rng.uniform(-2, 2, (2, state_count))
    probes = [create_probe(x=value) for value in x.tolist()]
    if script is sac:  # this close to 0, tanh is the identity
        snapshot = PolicySnapshot(build_linear_weights(sac, GAIN / BOUND, 0, SIGMA / BOUND), TEMPERATURE)
        probes = [probe | {"action": np.float32([action / BOUND])} for probe, action in zip(probes, u, strict=True)]
        expected = compute_soft_q(x, u)
    else:  # the actor sees (x - 1) / 2, its actions are rescaled by BOUND, and rewards are in units of 4
        normalizer = ppo.Normalizer()
        normalizer.mean, normalizer.var = 1.0, 4.0
        weights = build_linear_weights(ppo, 2 * GAIN / BOUND, GAIN / BOUND, SIGMA / BOUND)
        snapshot, expected = PolicySnapshot(weights, obs_normalizer=normalizer, return_var=16.0), compute_value(x) / 4
    simulator = create_simulator(script, env_name, snapshot, bound=BOUND)
    job_count = rollout_count // ROLLOUT_ENV_COUNT
    jobs = [[probe] * ROLLOUT_ENV_COUNT for probe in probes for _ in range(job_count)]
    returns, lengths = np.hstack([simulator.run_rollouts(starts, HORIZON, rng) for starts in jobs])
    assert (lengths == HORIZON).all()  # twice the environment's time limit
    return returns.reshape(state_count, rollout_count), expected


@pytest.mark.parametrize("script", [sac, ppo], ids=["soft_q", "v"])
def test_true_values_and_standard_errors_match_linear_quadratic_solution(script):
    returns, expected = sample_linear_quadratic_returns(script, "Linear", state_count=250, rollout_count=32)
    # Student's t with 31 and with 7 degrees of freedom. Each band is ±3 binomial standard deviations, plus skew.
    for count, quantile_68, quantile_95 in ((32, 1.011, 2.040), (8, 1.070, 2.365)):
        samples = returns.reshape(-1, count)
        true_value, se = samples.mean(1), samples.std(1, ddof=1) / math.sqrt(count)
        error = true_value - expected.repeat(32 // count)
        assert abs(error.mean()) < 3 * np.sqrt(np.square(se).sum()) / len(se)
        assert 0.59 < (abs(error) < quantile_68 * se).mean() < 0.77
        assert 0.90 < (abs(error) < quantile_95 * se).mean() < 0.99
        assert np.square(error).mean() == pytest.approx(np.square(se).mean(), rel=0.25)

    # An exact critic's measured error is the true values' noise, which the denoised columns remove.
    prediction = expected.repeat(4)[None]
    columns = critic_compare.compare_critics(prediction, prediction, true_value, se, 0)
    assert abs(columns["mse_denoised"]) < 0.15 * columns["mse"]
    assert abs(columns["variance_denoised"]) < 0.15 * columns["variance"]


@pytest.mark.parametrize("env_name", ["LegacyNoise", "GlobalNoise"])
def test_true_values_are_unbiased_with_other_generators(env_name):
    returns, expected = sample_linear_quadratic_returns(ppo, env_name, state_count=30, rollout_count=16)
    z_score = (returns.mean(1) - expected) / (returns.std(1, ddof=1) / 4)
    assert abs(z_score.mean()) < 0.7
    assert 0.6 < z_score.std() < 1.7


@pytest.mark.parametrize("seed", range(10))
def test_merged_moments_match_numpy_in_any_job_order(seed):
    rng = np.random.default_rng(seed)
    state_count, rollout_count = rng.integers(2, 40, 2).tolist()
    samples = rng.normal(1e6, 1, (2, state_count, rollout_count))
    flat_samples = samples.reshape(2, -1)
    jobs = np.split(flat_samples, range(ROLLOUT_ENV_COUNT, flat_samples.shape[1], ROLLOUT_ENV_COUNT), axis=1)
    moments = []
    for order in (range(len(jobs)), rng.permutation(len(jobs))):
        progress = {"results": {}, "merged_count": 0, "moments": np.zeros((state_count, 3))}
        for index in order:
            progress["results"][index] = jobs[index]
            critic_compare.merge_rollouts(progress, rollout_count)
        moments.append(progress["moments"].T)
    np.testing.assert_array_equal(*moments)
    np.testing.assert_allclose(moments[0], [samples[0].mean(1), samples[0].var(1) * rollout_count, samples[1].sum(1)])


def test_columns_match_hand_calculation():
    true_value, se = np.array([1.0, 1, 1]), np.array([1.0, 1, 2])
    prediction = np.array([[2.0, 3, 7], [0, 0, 0], [1, 1, 1]])  # residuals (1, 2, 6), all -1, and all 0
    columns = critic_compare.compare_critics(prediction, prediction - [0, 0, 3], true_value, se, reference_index=0)
    expected = {
        "mse": [41 / 3, 1, 0],
        "bias": [3, -1, 0],
        "variance": [14 / 3, 0, 0],
        "target_mse": [3] * 3,
        "target_bias": [1] * 3,
        "target_variance": [2] * 3,
        "prediction_variance": [14 / 3, 0, 0],
        "delta_mse": [0, 38 / 44, 1],
        "delta_bias": [0, 0.5, 1],
        "delta_variance": [0, 1, 1],
        "true_value_se": [math.sqrt(2)] * 3,
        "mse_denoised": [35 / 3, -1, -2],
        "variance_denoised": [10 / 3, -4 / 3, -4 / 3],
    }
    for name, values in expected.items():
        np.testing.assert_allclose(columns[name], values, err_msg=name)
    np.testing.assert_allclose(columns["bias_se"], [math.sqrt(14 / 3 / 3), 0, 0], rtol=0.1)
    assert columns["delta_mse_se"][0] == 0 < columns["delta_mse_se"][1]
    assert critic_compare.compute_scaled_delta(np.zeros(2), 0).tolist() == [0, 0]


def test_cosines_match_hand_calculation():
    gradients = np.array([[2.0, 0], [0, 3], [5, 5]])
    references = np.array([[1.0, 0], [1, 1], [0, -1]])  # pooled (2, 0); without each, (1, 0), (1, -1) and (2, 1)
    root = math.sqrt(0.5)
    held_out = (1 - root + 3 / math.sqrt(10)) / 3
    expected = {"cosine": 2 * root / 3, "pooled_cosine": (1 + root) / 3, "held_out_cosine": held_out}
    assert critic_compare.compute_gradient_cosines(gradients, references) == pytest.approx(expected)


def test_policy_gradients_match_bandit_solution(on_policy):
    """With reward 10 + a and a ~ N(b, 1), the gradient is 1 for the last bias b, and 0 for log_std.

    One sample's estimate for b has variance 2 with a centred reward, and 10² + 2 with an uncentred one.
    """
    critic = on_policy.Critic(on_policy.Args(hidden_size=2), 1)
    weights = build_linear_weights(on_policy, 0, 0, 1)
    snapshot = PolicySnapshot(weights, obs_normalizer=on_policy.Normalizer(), critics=[critic.state_dict()])
    simulator = create_simulator(on_policy, "Bandit", snapshot)
    gradients = np.array([simulator.compute_policy_gradients([25, 100], np.random.default_rng(i)) for i in range(60)])
    log_std, bias = gradients[..., 0], gradients[..., -1]  # [batches, sizes, (critic, none, reference)]
    expected_std = np.sqrt(np.array([2, 102, 2]) / np.array([[25], [100]]))
    assert (abs(bias.mean(0) - 1) < 4 * expected_std / math.sqrt(60)).all()
    np.testing.assert_allclose(bias.std(0), expected_std, rtol=0.3)
    assert abs(log_std[:, 1, 0].mean()) < 0.15


def test_rollouts_of_unequal_length_keep_their_own_returns():
    snapshot = PolicySnapshot(build_linear_weights(ppo, 0, 0, 1), obs_normalizer=ppo.Normalizer())
    simulator, rng = create_simulator(ppo, "Countdown", snapshot, gamma=0.5), np.random.default_rng(0)
    remaining = rng.integers(1, 20, ROLLOUT_ENV_COUNT - 1)
    returns, lengths = simulator.run_rollouts([create_probe(remaining=int(count)) for count in remaining], 12, rng)
    np.testing.assert_array_equal(lengths, np.minimum(remaining, 12))
    np.testing.assert_allclose(returns, 2 - 2 * 0.5**lengths)


PAPER_ENV_IDS = [f"{name}-v{n}" for name in ("Ant", "HalfCheetah", "Hopper", "Humanoid", "Walker2d") for n in (4, 5)]
OTHER_ENV_IDS = ["Pendulum-v1", "MountainCarContinuous-v0", "Swimmer-v5", "Reacher-v5", "Pusher-v5"]
OTHER_ENV_IDS += ["HumanoidStandup-v5", "InvertedPendulum-v5", "InvertedDoublePendulum-v5"]


@pytest.mark.parametrize("env_id", PAPER_ENV_IDS + OTHER_ENV_IDS)
def test_restored_state_continues_bit_for_bit(env_id):
    args = ppo.Args(env_id=env_id)
    original, restored = (CLEANUP.enter_context(critic_compare.open_rollout_env(ppo, args)) for _ in range(2))
    original.action_space.seed(0)
    actions, states, expected = [original.action_space.sample() for _ in range(90)], [], []
    for action in actions:  # past any termination, so that there are contacts
        states.append(critic_compare.save_env_state(original))
        obs, *rest = original.step(action)[:3]
        expected.append((obs.tobytes(), *rest))
    for start in (40, 0, 17):
        critic_compare.restore_env_state(restored, states[start], np.random.default_rng(start))
        for t in range(start, start + 50):
            obs, *rest = restored.step(actions[t])[:3]
            assert (obs.tobytes(), *rest) == expected[t]
    critic_compare.validate_restorable(ppo, args)


@pytest.mark.parametrize("env_id", ["Ant-v4", "Humanoid-v5"])
def test_validation_detects_an_inexact_restore(env_id, monkeypatch):
    monkeypatch.setattr(critic_compare, "CACHED_KINEMATIC_FIELDS", ())
    with pytest.raises(sac.ConfigurationError, match=f"cannot restore a state of {env_id}"):
        critic_compare.validate_restorable(sac, sac.Args(env_id=env_id))
