"""Estimates over seeds, each as an array [estimate, low, high] with its 95% interval.

A sample has its seeds on the last axis. An interval that does not exist is NaN.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

CONFIDENCE = 0.95
RESAMPLE_COUNT = 10_000
MIN_SEEDS = 5  # for a verdict; with fewer, a rare failure mode is usually missing from the sample
FIELLER_ITERATIONS = 8

BETTER, WORSE, NOISE = "better", "worse", "within the noise"
TOO_FEW, UNDEFINED, UNEQUAL_LENGTHS = "too few seeds to tell", "undefined", "unequal lengths"

Pair = tuple[np.ndarray, np.ndarray]  # a method's scores on one environment, and its baseline's


def compute_mean_variance(sample: np.ndarray) -> np.ndarray:
    """The squared standard error of the sample's mean."""
    seed_count = sample.shape[-1]
    return sample.var(-1, ddof=1) / seed_count if seed_count > 1 else np.full(sample.shape[:-1], np.nan)


def compute_critical_value(variances: Sequence[np.ndarray], samples: Sequence[np.ndarray]) -> np.ndarray:
    """Student's t for a sum of independent terms, with the Welch–Satterthwaite degrees of freedom."""
    total = np.sum(variances, axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        terms = [(v / total) ** 2 / (sample.shape[-1] - 1) for v, sample in zip(variances, samples, strict=True)]
        degrees_of_freedom = np.where(total == 0, np.inf, 1 / np.sum(terms, axis=0))
    return stats.t.ppf((1 + CONFIDENCE) / 2, degrees_of_freedom)


def create_t_interval(estimate: np.ndarray, samples: Sequence[np.ndarray], gradients: Sequence) -> np.ndarray:
    """The interval of a function of the samples' means, given its derivative by each mean."""
    variances = [gradient**2 * compute_mean_variance(s) for gradient, s in zip(gradients, samples, strict=True)]
    margin = compute_critical_value(variances, samples) * np.sqrt(np.sum(variances, axis=0))
    return np.stack([estimate, estimate - margin, estimate + margin])


def estimate_mean(*samples: np.ndarray) -> np.ndarray:
    """Student's interval of one sample's mean, or Welch–Satterthwaite's of the mean of several samples' means."""
    mean = np.mean([sample.mean(-1) for sample in samples], axis=0)
    return create_t_interval(mean, samples, [1 / len(samples)] * len(samples))


def estimate_difference(sample: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """Welch's interval of the difference of the means."""
    return create_t_interval(sample.mean(-1) - baseline.mean(-1), [sample, baseline], [1, -1])


def is_mean_nonzero(sample: np.ndarray) -> np.ndarray:
    _, low, high = estimate_mean(sample)
    return (low > 0) | (high < 0)


def compute_ratio(sample: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    return sample.mean(-1) / np.where(baseline.mean(-1) == 0, np.nan, baseline.mean(-1))


def estimate_ratio(sample: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """Fieller's interval: the ratios r for which Welch's test does not reject mean = r · baseline's mean.

    So it contains 1 when the interval of the difference contains 0. It is unbounded, and NaN here, if the baseline's
    own interval contains 0.
    """
    mean, baseline_mean = sample.mean(-1), baseline.mean(-1)
    variance, baseline_variance = compute_mean_variance(sample), compute_mean_variance(baseline)
    ratio, is_bounded = compute_ratio(sample, baseline), is_mean_nonzero(baseline)
    bounds = []
    for sign in (-1, 1):
        bound = ratio
        for _ in range(FIELLER_ITERATIONS):  # the degrees of freedom depend on r
            t = compute_critical_value([variance, bound**2 * baseline_variance], [sample, baseline])
            curvature = baseline_mean**2 - t**2 * baseline_variance
            curvature = np.where((curvature > 0) & is_bounded, curvature, np.nan)
            margin = t * np.sqrt(mean**2 * baseline_variance + curvature * variance)
            bound = (mean * baseline_mean + sign * margin) / curvature
        bounds.append(bound)
    return np.stack([ratio, *np.where(np.isnan(bounds[0] + bounds[1]), np.nan, bounds)])


def estimate_improvement(pairs: Sequence[Pair]) -> np.ndarray:
    """100 · (mean − baseline's mean) / |baseline's mean|, averaged over environments.

    The interval is Fieller's for one environment, and the delta method's for several. The delta method linearises the
    ratios, so it gives no interval where Fieller's is unbounded.
    """
    if len(pairs) == 1:
        ((sample, baseline),) = pairs
        estimate, *bounds = 100 * np.sign(baseline.mean(-1)) * (estimate_ratio(sample, baseline) - 1)
        return np.stack([estimate, *np.sort(bounds, axis=0)])
    improvements, gradients = [], []
    for sample, baseline in pairs:
        ratio = compute_ratio(sample, baseline)
        improvements.append(100 * np.sign(baseline.mean(-1)) * (ratio - 1))
        scale = 100 / len(pairs) / np.where(is_mean_nonzero(baseline), baseline.mean(-1), np.nan)
        gradients += [scale, scale * ratio]  # up to their signs
    return create_t_interval(np.mean(improvements, axis=0), [sample for pair in pairs for sample in pair], gradients)


def decide_verdict(pairs: Sequence[Pair]) -> np.ndarray:
    """From the difference on one environment. Several share no scale, so there from the mean improvement."""
    _, low, high = estimate_difference(*pairs[0]) if len(pairs) == 1 else estimate_improvement(pairs)
    has_too_few = min(sample.shape[-1] for pair in pairs for sample in pair) < MIN_SEEDS
    conditions = [(low <= 0) & (high >= 0), has_too_few, low > 0, high < 0]
    return np.select(conditions, [NOISE, TOO_FEW, BETTER, WORSE], UNDEFINED)


def bootstrap(samples: Sequence[np.ndarray], statistic: Callable[..., np.ndarray]) -> np.ndarray:
    """The seeded percentile bootstrap. Each sample is resampled on its own, which stratifies it by environment."""
    samples = [np.sort(sample) for sample in samples]  # so that the order of the runs does not matter
    estimate = statistic(*samples)
    if min(sample.shape[-1] for sample in samples) < 2:
        return np.stack([estimate, estimate * np.nan, estimate * np.nan])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", stats.DegenerateDataWarning)
        result = stats.bootstrap(
            samples,
            lambda *resampled, axis: statistic(*resampled),
            axis=-1,
            confidence_level=CONFIDENCE,
            method="percentile",
            n_resamples=RESAMPLE_COUNT,
            batch=1000,
            rng=np.random.default_rng(0),
        )
    return np.stack([estimate, *result.confidence_interval])


def compute_median_and_iqm(*samples: np.ndarray) -> np.ndarray:
    """The median of one environment's runs, or of several environments' means; and the IQM of all the runs."""
    pooled = np.concatenate(samples, axis=-1)
    units = pooled if len(samples) == 1 else np.stack([sample.mean(-1) for sample in samples], axis=-1)
    trim_count = pooled.shape[-1] // 4
    middle = np.sort(pooled, axis=-1)[
        ..., trim_count : pooled.shape[-1] - trim_count
    ]  # faster than trim_mean's partition
    units = np.sort(units, axis=-1)
    median = (units[..., (units.shape[-1] - 1) // 2] + units[..., units.shape[-1] // 2]) / 2
    return np.stack([median, middle.mean(-1)])


def compute_win_probability(*ranks: np.ndarray) -> np.ndarray:
    """Averaged over environments. The arguments alternate: a method's dense ranks on one, then the baseline's."""
    probabilities = []
    for sample, baseline in zip(ranks[::2], ranks[1::2], strict=True):
        # A histogram of each resample's ranks counts the pairs that `sample` wins, without forming the pairs.
        bin_count = sample.shape[-1] + baseline.shape[-1] + 1
        offsets = bin_count * np.arange(baseline[..., 0].size).reshape(*baseline.shape[:-1], 1)
        counts = np.bincount((baseline + offsets).ravel(), minlength=offsets.size * bin_count).reshape(-1, bin_count)
        wins = (counts.cumsum(-1) - counts / 2).ravel()[sample + offsets]  # a tie counts as half
        probabilities.append(wins.mean(-1) / baseline.shape[-1])
    return np.mean(probabilities, axis=0)


def estimate_win_probability(pairs: Sequence[Pair]) -> np.ndarray:
    """The probability that a run beats a run of the baseline, with its bootstrap interval."""
    ranks = []
    for sample, baseline in pairs:
        ranks += np.split(np.unique(np.concatenate([sample, baseline]), return_inverse=True)[1], [len(sample)])
    return bootstrap(ranks, lambda *resampled: compute_win_probability(*(r.astype(int) for r in resampled)))
