import pytest
from analysis_helpers import load_notes, load_scores, write_run
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import SummaryWriter, summary

from analysis.readers import read_runs
from analysis.readers.events import read_scalars


def write_cleanrl(root, count, seed=1, **extra):
    """The events of CleanRL's SAC: episode i has the return i and ends at step 10·i − 1."""
    directory = root / f"Hopper-v4__sac_continuous_action__{seed}__1700000000"
    directory.mkdir()
    config = {"exp_name": "sac_continuous_action", "env_id": "Hopper-v4", "seed": seed, "total_timesteps": 10 * count}
    table = "|param|value|\n|-|-|\n" + "\n".join(f"|{key}|{value}|" for key, value in (config | extra).items())
    with (directory / "events.out.tfevents.1700000000.host").open("wb") as file:
        writer = RecordWriter(file)
        writer.write(Event(summary=summary.text("hyperparameters", table)).SerializeToString())
        for i in range(1, count + 1):
            writer.write(
                Event(
                    step=10 * i - 1, summary=summary.scalar("charts/episodic_return", i, new_style=i == 2)
                ).SerializeToString()
            )


def test_no_episode_is_sampled_away(tmp_path):
    write_cleanrl(tmp_path, 12_000)
    (run,) = read_runs([tmp_path], [])
    assert list(run.episodes["return"]) == list(range(1, 12_001))
    assert (run.method.label, run.env, run.seed, run.finished) == ("sac_continuous_action", "Hopper-v4", "1", True)


def test_cleanrl_alpha_is_a_temperature(tmp_path):
    write_cleanrl(tmp_path, 3, seed=1, alpha=0.2, cuda=True)
    write_cleanrl(tmp_path, 3, seed=2, alpha=0.5, cuda=False)
    write_cleanrl(tmp_path, 3, seed=3, alpha=0.5, total_timesteps=1000)
    assert load_scores(tmp_path) == {
        ("sac_continuous_action ent_coef=0.2", "Hopper-v4", "1"): 2,
        ("sac_continuous_action ent_coef=0.5", "Hopper-v4", "2"): 2,
    }


@pytest.mark.parametrize(
    ("config", "expected_steps"),
    [
        ({"exp_name": "td3_continuous_action", "num_envs": 4}, [36, 76, 116]),
        ({"exp_name": "my_sac", "num_envs": 2}, [18, 38, 58]),
        ({"exp_name": "renamed", "num_envs": 2, "num_steps": 5}, [9, 19, 29]),
    ],
)
def test_off_policy_steps_are_multiplied_by_num_envs(tmp_path, config, expected_steps):
    write_cleanrl(tmp_path, 3, **config)
    (run,) = read_runs([tmp_path], [])
    assert list(run.episodes["step"]) == expected_steps
    assert run.finished


def test_purge_step_discards_the_events_of_the_interrupted_session(tmp_path):
    for session, (purge_step, steps) in enumerate([(None, [10, 20, 30, 40]), (20, [25, 35]), (26, [27])]):
        with SummaryWriter(tmp_path, purge_step=purge_step) as writer:
            for step in steps:
                writer.add_scalar("charts/episodic_return", session, step)
        (path,) = tmp_path.glob("events.out.*")
        path.rename(tmp_path / f"events.{session}.tfevents")
    assert [(step, value) for _, step, value in read_scalars(tmp_path)] == [(10, 0), (25, 1), (27, 2)]
    assert list(load_scores(tmp_path).values()) == [1]


def test_events_without_episodes_are_named_unless_they_belong_to_a_run(tmp_path):
    for directory in (write_run(tmp_path / "run") / "evaluation", tmp_path / "other"):
        with SummaryWriter(directory) as writer:
            writer.add_scalar("eval/return", 1, 100)
    skipped = [note for note in load_notes(tmp_path).splitlines() if note.startswith("Skipped")]
    assert skipped == [f"Skipped {tmp_path / 'other'}: its TensorBoard events have no charts/episodic_return."]
