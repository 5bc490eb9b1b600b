import gymnasium as gym
import numpy as np
import pytest
from analysis_helpers import load_notes, load_scores, read_results, write_monitor

from analysis import InputError

UUIDS = ["0b1c2d3e-1111-4222-8333-444455556666", "9f8e7d6c-1111-4222-8333-444455556666"]


def load_runs(*paths, **options):
    return {(method, seed): score for (method, _, seed), score in load_scores(*paths, **options).items()}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("kind", "env_count"), [("Monitor", 1), ("Monitor", 3), ("VecMonitor", 3)])
def test_monitor_files_of_a_real_run(tmp_path, kind, env_count):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    directory = tmp_path / "ppo" / "Pendulum-v1_7"
    directory.mkdir(parents=True)
    if kind == "Monitor":
        env = make_vec_env("Pendulum-v1", env_count, monitor_dir=str(directory))
    else:
        env = VecMonitor(DummyVecEnv([lambda: gym.make("Pendulum-v1")] * env_count), str(directory))
    model = PPO("MlpPolicy", env, n_steps=400, n_epochs=1, seed=0, device="cpu").learn(400 * env_count)
    env.close()
    second_episodes = [episode["r"] for episode in model.ep_info_buffer][env_count:]
    (row,) = read_results(tmp_path, window=200 * env_count).scores.itertuples()
    assert (row.method, row.env, row.seed, row.steps) == ("ppo", "Pendulum-v1", "7", 400 * env_count)
    assert row.score == pytest.approx(np.mean(second_episodes))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["ppo/seed1/0.", "ppo/seed1/1.", "ppo/seed2/0."], [("ppo", "1"), ("ppo", "2")]),
        (["ppo/seed1.", "ppo/seed2."], [("ppo", "1"), ("ppo", "2")]),
        (["ppo/seed1/.", "ppo/seed2/."], [("ppo", "1"), ("ppo", "2")]),
        (["ppo/seed1/train/", "ppo/seed2/monitor/"], [("ppo", "1"), ("ppo", "2")]),
        (["ppo/Walk-v4_1/0.", "td3/Walk-v4_1/0."], [("ppo", "1"), ("td3", "1")]),
        (["ppo/Stroll-v0_1/0.", "td3/Stroll-v0_2/0."], [("ppo", "1"), ("td3", "2")]),
        (["ppo/walk/seed1/", "mine_Walk-v1_seed2/"], [("mine", "2"), ("ppo", "1")]),
        (["PPO-v1/1/", "PPO-v2/1/"], [("PPO-v1", "1"), ("PPO-v2", "1")]),
        (["seed4/ppo.", "seed4/td3."], [("ppo", "4"), ("td3", "4")]),
        ([f"ppo/Walk-v3_1_{uuid}/0." for uuid in UUIDS], [("ppo", "1_0b1c2d3e"), ("ppo", "1_9f8e7d6c")]),
        (["PPO_1/", "SAC_1/"], [("PPO", "1"), ("SAC", "1")]),
        (["ppo_batch_32/", "ppo_batch_64/"], [("ppo_batch_32", "ppo_batch_32"), ("ppo_batch_64", "ppo_batch_64")]),
        (["a/ppo/1/", "b/ppo/2/"], [("ppo directory=a", "1"), ("ppo directory=b", "2")]),
    ],
)
def test_monitor_runs_are_named_from_their_paths(tmp_path, monkeypatch, files, expected):
    monkeypatch.chdir(tmp_path)
    for prefix in files:
        write_monitor(tmp_path / f"{prefix}monitor.csv", [1], env="Walk-v3")
    assert [(method, seed) for method, _, seed in load_scores(tmp_path)] == expected


def play_episodes(path, reward, episode_count):
    from stable_baselines3.common.monitor import Monitor

    env = gym.wrappers.TransformReward(gym.make("Pendulum-v1", max_episode_steps=5), lambda _: reward)
    with Monitor(env, str(path), override_existing=False) as monitor:
        for _ in range(episode_count):
            monitor.reset(seed=0)
            for _ in range(5):
                monitor.step(np.zeros(1, np.float32))


def test_appending_monitor_without_header(tmp_path):
    directory = tmp_path / "ppo" / "Pendulum-v1_2"
    play_episodes(f"{directory}/", reward=1.0, episode_count=20)
    play_episodes(directory / ".monitor.csv", reward=3.0, episode_count=2)
    assert load_scores(tmp_path, window=10) == {("ppo", "Pendulum-v1", "2"): 15}


@pytest.mark.parametrize("env_count", [1, 3])
def test_resumed_episodes_come_last(tmp_path, env_count):
    for index in range(env_count):
        times = [time + index / 10 for time in (20, 40, 60, 25, 45, 2)]
        write_monitor(tmp_path / f"sac/seed5/{index}.monitor.csv", [1, 1, 1, 2, 2, 7], times=times)
    assert load_runs(tmp_path, window=10 * env_count) == {("sac", "5"): 7}
    assert load_runs(tmp_path, window=30 * env_count) == {("sac", "5"): pytest.approx(11 / 3)}


def test_repeated_header_is_skipped(tmp_path):
    path = write_monitor(tmp_path / "sac/seed5/monitor.csv", [1, 1, 1])
    path.write_bytes(path.read_bytes() + write_monitor(tmp_path / "sac/seed5/monitor.csv", [4], 50).read_bytes())
    assert load_runs(tmp_path, window=20) == {("sac", "5"): 2.5}


@pytest.mark.parametrize(("last_line", "expected"), [("8,10,3.5", 4), ("8,10,", 2), ("8,1", 2)])
def test_last_line_without_newline_counts_if_complete(tmp_path, last_line, expected):
    with write_monitor(tmp_path / "sac/seed5/monitor.csv", [1, 3]).open("a") as file:
        file.write(last_line)
    assert load_runs(tmp_path) == {("sac", "5"): expected}


@pytest.mark.parametrize(
    ("training", "evaluation"),
    [
        ("train.", "eval."),
        ("0.", "eval_0."),
        ("", "Test."),
        ("0.", "eval/0."),
        ("train/", "eval_logs/"),
        ("", "evalenv."),
    ],
)
def test_evaluation_file_is_left_out_by_name(tmp_path, training, evaluation):
    write_monitor(tmp_path / f"td3/seed2/{training}monitor.csv", [3, 3])
    path = write_monitor(tmp_path / f"td3/seed2/{evaluation}monitor.csv", [50, 50, 50])
    assert load_runs(tmp_path) == {("td3", "2"): 3}
    assert f"evaluation's monitor file: {path}" in load_notes(tmp_path)
    assert list(load_scores(path).values()) == [50]


@pytest.mark.parametrize("stem", ["a2c_{}", "a2c/{}", "a2c_{}_0"])
def test_files_with_disjoint_times_are_separate_runs(tmp_path, stem):
    for seed in (1, 2, 10):
        write_monitor(tmp_path / f"{stem.format(seed)}.monitor.csv", [seed] * 3, start_time=100 * seed)
        if stem.endswith("_0"):
            write_monitor(tmp_path / f"a2c_{seed}_1.monitor.csv", [seed] * 3, start_time=100 * seed + 0.5)
    assert load_runs(tmp_path) == {("a2c", "1"): 1, ("a2c", "2"): 2, ("a2c", "10"): 10}
    assert ("Merged" in load_notes(tmp_path)) is stem.endswith("_0")


def test_overlapping_files_are_merged_with_a_note(tmp_path):
    write_monitor(tmp_path / "a2c/seed1/0.monitor.csv", [1, 1])
    write_monitor(tmp_path / "a2c/seed1/1.monitor.csv", [5, 5], start_time=0.5)
    write_monitor(tmp_path / "a2c/seed1/2.monitor.csv", [], start_time=0.6)
    assert load_runs(tmp_path, window=10) == {("a2c", "1"): 5}
    assert "times overlap: 0.monitor.csv, 1.monitor.csv in" in load_notes(tmp_path)


def format_ordered_dict(**items):
    pairs = "".join(f"  - - {key}\n    - {value}\n" for key, value in items.items())
    return f"!!python/object/apply:collections.OrderedDict\n-\n{pairs}"


def write_zoo_run(directory, seed, config, **args):
    write_monitor(directory / "0.monitor.csv", [seed])
    (directory / "Toy-v0").mkdir()
    (directory / "Toy-v0/args.yml").write_text(format_ordered_dict(algo="tqc", env="Toy-v0", seed=seed, **args))
    (directory / "Toy-v0/config.yml").write_text(format_ordered_dict(**config))


def test_zoo_seed_comes_from_its_arguments(tmp_path):
    for seed, uuid in zip((7, 8), UUIDS, strict=True):
        write_zoo_run(tmp_path / f"tqc/Toy-v0_1_{uuid}", seed, {"train_freq": "!!python/tuple [1, step]"}, uuid=seed)
    assert load_runs(tmp_path) == {("tqc", "7"): 7, ("tqc", "8"): 8}


@pytest.mark.parametrize(
    ("key", "values", "expected"),
    [
        ("gamma", ["0.9", "0.98"], ["0.9", "0.98"]),
        ("act", ["!!python/name:torch.nn.ELU ''", "!!python/name:torch.nn.ReLU ''"], ["torch.nn.ELU", "torch.nn.ReLU"]),
    ],
)
def test_zoo_runs_with_different_configs_are_not_pooled(tmp_path, key, values, expected):
    for seed, value in enumerate(values):
        write_zoo_run(tmp_path / f"tqc/Toy-v0_{seed + 1}", seed, {"batch_size": 64, key: value})
    assert [method for method, _ in load_runs(tmp_path)] == [f"tqc {key}={value}" for value in expected]


def test_zoo_runs_with_different_env_kwargs_are_not_pooled(tmp_path):
    write_zoo_run(tmp_path / "tqc/Toy-v0_1", 1, {"gamma": 0.9}, env_kwargs="null")
    write_zoo_run(tmp_path / "tqc/Toy-v0_2", 2, {"gamma": 0.9}, env_kwargs="{g: 5}")
    assert [method for method, _ in load_runs(tmp_path)] == ["tqc", 'tqc env_kwargs={"g":5}']


def test_zoo_yaml_is_not_executed(tmp_path):
    marker = tmp_path / "executed"
    write_zoo_run(tmp_path / "tqc/Toy-v0_1", 3, {"callback": f"!!python/object/apply:os.mkdir ['{marker}']"})
    assert load_runs(tmp_path) == {("tqc", "3"): 3}
    assert not marker.exists()


def test_invalid_zoo_yaml_is_rejected_by_name(tmp_path):
    write_zoo_run(tmp_path / "tqc/Toy-v0_1", 3, {"gamma": "[unclosed"})
    with pytest.raises(InputError, match=r"config\.yml"):
        read_results(tmp_path)
