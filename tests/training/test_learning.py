"""With their default settings and compilation, the scripts learn."""

import numpy as np
import pytest
from support import (
    read_episodes,
    sac,
)

pytestmark = pytest.mark.filterwarnings("error:Cannot compile")
devices = [pytest.param("cpu", marks=pytest.mark.learning), pytest.param("cuda", marks=pytest.mark.cuda)]


def train_and_score(script, directory, options):
    script.main([*options.split(), "--run-dir", str(directory)])
    return np.mean([episode_return for _, episode_return, _ in read_episodes(directory)[-10:]])


@pytest.mark.parametrize("device", devices)
@pytest.mark.parametrize("alpha", [1e-4, 0.5])
def test_sac_swings_the_pendulum_up(tmp_path, device, alpha):
    options = f"--env-id Pendulum-v1 --alpha {alpha} --learning-starts 1000 --total-timesteps 10000 --device {device}"
    assert train_and_score(sac, tmp_path, options) > -400  # random actions score about -1200


@pytest.mark.parametrize("device", devices)
def test_the_pole_is_balanced(on_policy, tmp_path, device):
    options = f"--env-id InvertedPendulum-v5 --total-timesteps 40000 --device {device}"
    assert train_and_score(on_policy, tmp_path, options) > 300  # random actions score about 5
