"""Shadow critics of edited scripts, compiled shadows, and shadows on threads."""

import threading

import numpy as np
import pytest
import torch
from study_support import (
    assert_same_study,
    assert_same_training,
    get_column,
    get_gradient_flags,
    import_edited_script,
    read_rows,
    run_plain,
    run_study,
    run_until,
)
from support import compute_relative_error, flatten_tensors, ppo, read_state, sac

import critic_compare

RANDOM_CRITIC_EDITS = {
    "sac": ("        nn.ReLU(),\n", "        nn.ReLU(),\n        *[nn.Dropout(0.2)] * (output_size == 1),\n"),
    "ppo": (
        "return self.net(obs).squeeze(-1)",
        "return self.net(torch.dropout(obs, 0.2, True) + np.random.rand() + random.random()).squeeze(-1)",
    ),
}
ADAMW = """
class Adam(torch.optim.AdamW):
    def __init__(self, params, lr, eps):
        self.params = list(params)
        super().__init__(self.params, lr, eps=eps)

    def step(self, grads):
        for param, grad in zip(self.param_groups[0]["params"], grads):
            param.grad = grad
        super().step()

    def minimize(self, loss):
        self.step(torch.autograd.grad(loss, self.param_groups[0]["params"]))


class Actor("""


@pytest.mark.parametrize("script", [sac, ppo])
@pytest.mark.slow
def test_random_critic_with_torch_optimizer_trains_and_resumes_exactly(script, tmp_path, monkeypatch):
    edits = [RANDOM_CRITIC_EDITS[script.ALGORITHM], ("\nclass Actor(", ADAMW)]
    edited = import_edited_script(monkeypatch, tmp_path, script, edits)
    flags = ["--shadow-alphas", *get_gradient_flags(script)]
    assert run_plain(edited, "--run-dir", tmp_path / "plain") == 0
    assert run_study(edited, *flags, "--run-dir", tmp_path / "expected") == 0
    assert_same_training(tmp_path / "expected", tmp_path / "plain")
    run_until(monkeypatch, "on_step", 80, edited, *flags, "--run-dir", tmp_path / "actual")
    assert run_study(edited, *flags, "--run-dir", tmp_path / "actual") == 0
    assert_same_study(tmp_path / "actual", tmp_path / "expected")


def test_shadows_follow_an_edited_learning_rate_decay(tmp_path, monkeypatch):
    line = "        critic_inputs = []\n"
    decay = '        self.agent.critic.optimizer.param_groups[0]["lr"] *= 0.9\n'
    edited = import_edited_script(monkeypatch, tmp_path, sac, [("\nclass Actor(", ADAMW), (line, line + decay)])
    assert run_study(edited, "--alpha", 0.5, "--shadow-alphas", 0.5, "--run-dir", tmp_path / "run") == 0
    rows = read_rows(tmp_path / "run/critics.csv")
    np.testing.assert_array_equal(get_column(rows, "mse", role="shadow"), get_column(rows, "mse", role="main"))


def test_measurement_leaves_batch_norm_statistics_unchanged(tmp_path, monkeypatch):
    edit = "        nn.ReLU(),\n", "        nn.ReLU(),\n        *[nn.BatchNorm1d(hidden_size)] * (output_size == 1),\n"
    edited = import_edited_script(monkeypatch, tmp_path, sac, [edit])
    assert run_plain(edited, "--run-dir", tmp_path / "plain") == 0
    assert run_study(edited, "--shadow-alphas", "--run-dir", tmp_path / "study") == 0
    assert_same_training(tmp_path / "study", tmp_path / "plain")


def compile_only_shadows(monkeypatch, script):
    """The scripts' own tests cover their compiled updates. Returns the threads that trained a shadow."""
    compile_function, threads = script.compile_function, set()
    train_shadow = critic_compare.OffPolicyAdapter.train_shadow

    def compile_shadow_function(function, args):
        return compile_function(function, args) if function.__name__ == "update_shadow" else function

    def record_thread(*inputs):
        threads.add(threading.current_thread())
        train_shadow(*inputs)

    monkeypatch.setattr(script, "compile_function", compile_shadow_function)
    monkeypatch.setattr(critic_compare.OffPolicyAdapter, "train_shadow", record_thread)
    return threads


@pytest.mark.slow
@pytest.mark.parametrize("script", [sac, ppo])
def test_compiled_shadows_match_main_critic_with_any_worker_count(script, tmp_path, monkeypatch, capsys):
    threads = compile_only_shadows(monkeypatch, script)
    flags = ["--compile", "--correction", "--shadow-alphas", 0.1, 0.2, 0.3, 0.4, 0.6]  # more than the recompile limit
    for count in (1, 3):
        assert run_study(script, *flags, "--workers", count, "--run-dir", tmp_path / str(count)) == 0
        assert (len(threads) > 1) == (script is sac and count > 1)
    assert "Cannot compile" not in capsys.readouterr().err
    assert_same_study(tmp_path / "1", tmp_path / "3")

    state = read_state(tmp_path / "3")
    names = [key.removeprefix("critic.") for key in state["agent"] if key.startswith("critic.optimizer.exp_avg")]
    main = flatten_tensors(state["agent"][f"critic.{name}"] for name in names)
    same, other = (flatten_tensors(state["shadows"][f"{index}.{name}"] for name in names) for index in (0, 1))
    assert compute_relative_error(same, main) < 1e-3 < compute_relative_error(other, main)


@pytest.mark.slow
def test_compiled_shadows_with_dropout_stay_isolated(tmp_path, monkeypatch, capsys):
    edited = import_edited_script(monkeypatch, tmp_path, sac, [RANDOM_CRITIC_EDITS["sac"]])
    compile_only_shadows(monkeypatch, edited)
    assert run_plain(edited, "--run-dir", tmp_path / "plain") == 0
    assert run_study(edited, "--compile", "--workers", 2, "--run-dir", tmp_path / "study") == 0
    assert "Cannot compile" not in capsys.readouterr().err
    assert_same_training(tmp_path / "study", tmp_path / "plain")


@pytest.mark.cuda
def test_study_on_cuda(script, tmp_path):
    flags = ["--device", "cuda", "--compile"]
    assert run_plain(script, *flags, "--run-dir", tmp_path / "plain") == 0
    torch.compiler.reset()
    flags += ["--shadow-alphas", 0.1, *get_gradient_flags(script)]
    assert run_study(script, *flags, "--run-dir", tmp_path / "study") == 0
    assert_same_training(tmp_path / "study", tmp_path / "plain")
    rows = read_rows(tmp_path / "study/critics.csv")
    np.testing.assert_allclose(*get_column(rows, "mse", alpha="0.1").reshape(-1, 2).T, rtol=1e-3)
