"""An edit to a script takes effect, compiled or not, and its run resumes exactly."""

import importlib.util
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    CLEANUP,
    ROOT,
    assert_same_run,
    compute_relative_error,
    create_trainer,
    flatten_tensors,
    ppo,
    read_episodes,
    read_json,
    read_state,
    run_script,
    sac,
    train,
    trpo,
)


def parse_documented_edits():
    page = (ROOT / "docs/editing.md").read_text(encoding="utf-8")
    diffs = re.findall(r"^## ([^\n]+)\n(?:(?!^#).)*?^```diff\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    assert len(diffs) == page.count("```diff") == 4

    def select_lines(hunk, signs):
        return "".join(line[1:] for line in hunk.splitlines(keepends=True) if line[0] in signs)

    return {
        heading: [(select_lines(hunk, " -"), select_lines(hunk, " +")) for hunk in diff.split("@@\n")]
        for heading, diff in diffs
    }


def insert_before(anchor, *lines):
    """An edit that inserts statements into a method, before the line that starts with `anchor`."""
    return f"        {anchor}", "".join(f"        {line}\n" for line in lines) + f"        {anchor}"


def count_updates(actor_step):
    return [
        insert_before("self.actor = Actor(", "self.count = 0"),
        (f"        {actor_step}", f"        self.count += 1\n        if self.count % 2:\n            {actor_step}"),
    ]


BEFORE_UPDATE = "if self.args.final_alpha:"
LR_DECAY = [insert_before(BEFORE_UPDATE, "self.agent.critic.optimizer.lr *= 0.9")]
NEW_ALPHA = [insert_before(BEFORE_UPDATE, "self.agent.critic.alpha = torch.tensor(self.global_step / 300)")]
ELU = [('"tanh": nn.Tanh', '"tanh": nn.ELU')]
ON_POLICY_DROPOUT = [insert_before("self.optimizer = Adam(", "self.net.insert(2, nn.Dropout(0.2))")]
ON_POLICY_LAYER_NORM = [("(first, activation(),", "(first, nn.LayerNorm(args.hidden_size), activation(),")]
PPO_MEAN = "self.net(obs) + self.log_std.exp() * noise"
DOCUMENTED = parse_documented_edits()

# Each entry is (script, replacements, whether the update stays compiled).
EDITS = {
    "sac-lr-decay": (sac, LR_DECAY, True),
    "sac-new-alpha-tensor": (sac, NEW_ALPHA, True),
    "sac-counter": (sac, count_updates("self.actor_optimizer.minimize(actor_loss)"), False),
    "sac-changing-float": (
        sac,
        [insert_before(BEFORE_UPDATE, "self.agent.target_entropy = self.global_step / 10")],
        False,
    ),
    "sac-numpy-random": (sac, [("(next_q + next_bonus)", "(next_q + next_bonus + np.random.randn())")], False),
    "sac-python-random": (sac, [("(next_q + next_bonus)", "(next_q + next_bonus + random.random())")], None),
    "sac-print": (sac, [insert_before("return torch.minimum(q1, q2)", "print('in the update')", "q1 = 2 * q1")], False),
    "sac-silu": (sac, [("nn.ReLU()", "nn.SiLU()")], True),
    "sac-dropout": (
        sac,
        [insert_before("self.target_nets = ", "for net in self.nets:", "    net.insert(2, nn.Dropout(0.2))")],
        True,
    ),
    "sac-shared-layer-norm": (sac, [("nn.ReLU(),", "nn.LayerNorm(hidden_size), nn.ReLU(),")], True),
    "sac-tensor-literal": (sac, [("(next_q + next_", "(torch.minimum(next_q, torch.tensor(-1.0)) + next_")], True),
    "sac-no-bias": (sac, [("Linear(input_size, hidden_size)", "Linear(input_size, hidden_size, bias=False)")], True),
    "sac-delayed-actor": (sac, DOCUMENTED["A delayed actor update"], True),
    "sac-layer-norm-critic": (sac, DOCUMENTED["A LayerNorm critic"], True),
    "sac-adamw": (sac, DOCUMENTED["Another optimiser"], False),
    "sac-other-state": (sac, DOCUMENTED["Saving other state"], True),
    "sac-scheduler-and-generators": (
        sac,
        [
            *DOCUMENTED["Another optimiser"],
            insert_before("self.alpha = ", "self.generators = [torch.Generator(), np.random.default_rng(0)]"),
            ("(next_q + next_", "(next_q + torch.rand((), generator=self.generators[0]) + next_"),
            ("* (1 - batch.terminated)", "* self.generators[1].random() * (1 - batch.terminated)"),
            insert_before(
                "capacity = ", "self.scheduler = torch.optim.lr_scheduler.StepLR(self.agent.critic.optimizer, 7, 0.8)"
            ),
            insert_before("return StepResult(episodes, metrics", "self.scheduler.step()"),
        ],
        False,
    ),
    "ppo-lr-decay-and-alpha": (ppo, LR_DECAY + NEW_ALPHA, True),
    "ppo-counter": (ppo, count_updates("self.actor_optimizer.step([grad_scale * grad for grad in grads])"), False),
    "ppo-elu-and-dropout": (ppo, ELU + ON_POLICY_DROPOUT, True),
    "ppo-layer-norm": (ppo, ON_POLICY_LAYER_NORM, True),
    "ppo-numpy-random": (ppo, [("self(obs), target,", "self(obs), target + np.random.randn(),")], False),
    "trpo-all": (trpo, LR_DECAY + NEW_ALPHA + ELU + ON_POLICY_DROPOUT, True),
}
# Each compiled graph takes half a minute, so CI compiles these and `pytest -m edits` compiles all.
CI_EDITS = {"sac-lr-decay", "sac-new-alpha-tensor", "sac-counter", "sac-numpy-random", "sac-print", "sac-dropout"}
CI_EDITS |= {"sac-delayed-actor", "sac-adamw", "sac-tensor-literal", "sac-other-state", "ppo-numpy-random"}
UNSAVED_STATE = {"sac-counter", "ppo-counter"}  # a Python attribute, which docs/editing.md says is not saved


def load_edited_script(script, replacements, directory):
    source = Path(script.__file__).read_text(encoding="utf-8")
    for old, new in replacements:
        assert old in source, old
        source = source.replace(old, new)
    path = directory / "edited.py"
    path.write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("edited", path)
    sys.modules["edited"] = module = importlib.util.module_from_spec(spec)
    CLEANUP.callback(sys.modules.pop, "edited", None)
    spec.loader.exec_module(module)
    return module


def read_weights(directory):
    agent = read_state(directory)["agent"]
    return flatten_tensors(value for name, value in agent.items() if name.endswith((".weight", ".bias")))


def assert_exact_resume(script, tmp_path, expected_directory, *flags):
    for total in (64, 128):
        if "--compile" in flags:
            torch.compiler.reset()  # as in a new process
        assert run_script(script, *flags, "--total-timesteps", total, "--run-dir", tmp_path / "resumed") == 0
    assert_same_run(tmp_path / "resumed", expected_directory)


@pytest.mark.parametrize("name", EDITS)
def test_eager_edit_takes_effect_and_resumes_exactly(name, tmp_path):
    original, replacements, _ = EDITS[name]
    script = load_edited_script(original, replacements, tmp_path)
    assert run_script(original, "--run-dir", tmp_path / "original") == 0
    assert run_script(script, "--run-dir", tmp_path / "edited") == 0
    assert not torch.equal(read_weights(tmp_path / "edited"), read_weights(tmp_path / "original"))
    assert read_json(tmp_path / "edited/config.json")["script_sha256"] != original.SCRIPT_SHA256
    if name not in UNSAVED_STATE:
        assert_exact_resume(script, tmp_path, tmp_path / "edited")


@pytest.mark.edits
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in CI_EDITS)) for name in EDITS])
def test_compiled_edit_matches_eager_and_resumes_exactly(name, tmp_path, capsys):
    original, replacements, stays_compiled = EDITS[name]
    script = load_edited_script(original, replacements, tmp_path)
    # PPO compiles one or two minibatches per call here, which takes a fraction of the time that four do.
    flags = ["--minibatch-size", 64, "--update-epochs", 6 if "dropout" in name else 5] if original is ppo else []
    agent = create_trainer(script).agent.state_dict()
    initial = flatten_tensors(value for name, value in agent.items() if name.endswith((".weight", ".bias")))
    assert run_script(script, *flags, "--run-dir", tmp_path / "eager") == 0
    capsys.readouterr()
    assert run_script(script, *flags, "--compile", "--run-dir", tmp_path / "compiled") == 0
    output = capsys.readouterr()

    assert stays_compiled is None or output.err.count("Cannot compile") == (0 if stays_compiled else 1), output.err
    assert output.out.count("in the update") == (128 - 40 if name == "sac-print" else 0)
    tolerance = 2e-2 if original is trpo else 1e-3  # conjugate gradients amplify rounding errors
    actual, expected = (read_weights(tmp_path / mode) - initial for mode in ("compiled", "eager"))
    assert compute_relative_error(actual, expected) < tolerance
    actual, expected = (read_episodes(tmp_path / mode) for mode in ("compiled", "eager"))
    np.testing.assert_allclose(actual, expected, rtol=tolerance / 10)
    if name in ("sac-changing-float", "sac-dropout", "sac-lr-decay", "sac-python-random"):
        assert_exact_resume(script, tmp_path, tmp_path / "compiled", "--compile")


ACTOR_EDITS = {
    "unedited": ([], True),
    "arithmetic": ([(PPO_MEAN, "self.net(obs) + 0.5 * self.log_std.exp() * noise")], True),
    "elu": (ELU, False),
    "layer-norm": (ON_POLICY_LAYER_NORM, False),
    "clamp-that-is-inactive-at-first": ([(PPO_MEAN, f"({PPO_MEAN}).clamp(-1.5, 1.5)")], False),
    "late-branch": ([(PPO_MEAN, f"{PPO_MEAN} if noise.max() < 1.5 else torch.zeros_like(noise)")], False),
    "forward-hook": (
        [insert_before("self.log_std = ", "self.net.register_forward_hook(lambda _, x, y: y.clamp(-0.01, 0.01))")],
        False,
    ),
    "rebound-weights": (
        [insert_before("noise = self.rng", "self.agent.actor.net[0].weight.data = torch.rand(16, 3)")],
        True,
    ),
    "replaced-actor": ([insert_before("noise = self.rng", "self.agent.actor = Actor(self.args, 3, 2)")], True),
    "state-in-forward": ([insert_before(f"return {PPO_MEAN}", "self.last_obs = obs")], False),
}


@pytest.mark.parametrize("name", ACTOR_EDITS)
def test_on_policy_actions_come_from_the_edited_actor(on_policy, name, tmp_path):
    replacements, uses_numpy = ACTOR_EDITS[name]
    trainer = create_trainer(load_edited_script(on_policy, replacements, tmp_path))
    for _ in range(100):
        obs, noise = 3 * torch.randn(1, 3), torch.randn(1, 2)
        expected = trainer.agent.actor(obs, noise).detach()
        np.testing.assert_allclose(
            trainer.run_actor(trainer.agent.actor, obs.numpy(), noise.numpy()), expected, atol=1e-5
        )
        trainer.step()
    assert trainer.run_actor.uses_numpy == uses_numpy


@pytest.mark.parametrize(
    ("replacements", "uses_numpy"),
    [
        ([("clamp(-20, 2)", "clamp(-3, -2)")], True),
        ([insert_before("obs = stack_obs", "self.agent.actor.net[4] = nn.Linear(16, 4)")], True),
        ([("nn.ReLU()", "nn.SiLU()")], False),
        ([("log_std.exp()", "nn.functional.softplus(log_std)")], False),
        ([("(mean + log_std", "(mean / mean.std() + log_std")], False),  # NumPy's std divides by n, torch's by n - 1
    ],
)
def test_sac_actions_come_from_the_edited_actor(tmp_path, replacements, uses_numpy):
    trainer = create_trainer(load_edited_script(sac, replacements, tmp_path), "--learning-starts", 10)
    train(trainer, 10)
    for _ in range(2):
        obs, noise = torch.randn(1, 3), torch.randn(1, 2)
        actual = trainer.run_actor(trainer.agent.actor, obs.numpy(), noise.numpy())
        for actual_output, expected in zip(actual, trainer.agent.actor(obs, noise), strict=True):
            np.testing.assert_allclose(actual_output, expected.detach(), atol=1e-4)
        trainer.agent.actor.net[0].weight.data = torch.randn(16, 3)
    assert trainer.run_actor.uses_numpy == uses_numpy


@pytest.mark.parametrize("location", ["build_mlp", "Agent"])
def test_policy_is_rejected_by_another_actor(script, tmp_path, location):
    replacements = [("nn.ReLU()", "nn.SiLU()")] if script is sac else ELU
    if location == "Agent":
        replacements = [insert_before("self.critic = Critic(", "self.actor.net[1] = nn.Sigmoid()")]
    edited = load_edited_script(script, replacements, tmp_path)
    assert run_script(edited, "--run-dir", tmp_path / "run") == 0
    assert edited.load_policy(tmp_path / "run/policy.pt")(np.ones(3)).shape == (2,)
    with pytest.raises(script.ConfigurationError, match="another Actor"):
        script.load_policy(tmp_path / "run/policy.pt")


def test_run_resumes_under_a_script_with_a_new_flag(script, tmp_path, capsys):
    assert run_script(script, "--total-timesteps", 64, "--run-dir", tmp_path / "run") == 0
    edited = load_edited_script(script, [("    seed: int = 1\n", "    seed: int = 1\n    width: int = 7\n")], tmp_path)
    assert edited.load_policy(tmp_path / "run/policy.pt")(np.ones(3)).shape == (2,)
    assert run_script(edited, "--width", 8, "--run-dir", tmp_path / "run") == 2
    assert run_script(edited, "--run-dir", tmp_path / "run") == 0
    assert "script_sha256" in capsys.readouterr().out
    assert read_json(tmp_path / "run/config.json")["width"] == 7


def test_checkpoint_of_other_networks_is_rejected(tmp_path, capsys):
    assert run_script(sac, "--total-timesteps", 64, "--run-dir", tmp_path / "run") == 0
    edited = load_edited_script(sac, DOCUMENTED["A LayerNorm critic"], tmp_path)
    assert run_script(edited, "--run-dir", tmp_path / "run") == 2
    assert "does not fit this script" in capsys.readouterr().err


def test_state_that_a_resume_could_not_load_fails_before_training(tmp_path, capsys):
    edited = load_edited_script(sac, [('{"step": self.global_step}', '{"step": 0, "queue": deque()}')], tmp_path)
    assert run_script(edited, "--run-dir", tmp_path / "run") == 1
    assert "collections.deque" in capsys.readouterr().err


def test_hash_ignores_comments_docstrings_and_formatting():
    source = b'def f(x):\n    """Doc."""\n    return x + 1  # comment\n'
    assert sac.hash_source(source) == sac.hash_source(b"\n\ndef f( x ):\n  return (x\n  +1)\n")
    assert sac.hash_source(source) != sac.hash_source(source.replace(b"1", b"2"))
