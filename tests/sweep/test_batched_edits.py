"""An edited script gives the result that it gives alone, or is rejected by name."""

import sys
import threading

import pytest
from batched_support import assert_similar_runs, plan_grid, train_batched, train_separately, write_edited_script
from support import TIMEOUT, sac

from analysis import InputError
from analysis.sweep.batched.job import JobOptions, validate_job
from analysis.sweep.batched.python_state import reject_side_effects

AGENT_INIT = "        self.target_entropy = -action_dim\n"
ACTOR_STEP = "        self.actor_optimizer.minimize(actor_loss)\n"
FIRST_LAYER = "        Linear(input_size, hidden_size),\n"
STORE = "        self.global_step += len(self.envs)\n"
STEP = "        obs = stack_obs(self.envs)\n"
GLOBALS = 'ALGORITHM = "sac"\n'


def append_line(anchor, line):
    return anchor, f"{anchor}{anchor[: len(anchor) - len(anchor.lstrip())]}{line}\n"


REJECTED_EDITS = {  # by a part of the message
    "`Trainer.step` is edited": [append_line(STEP, "self.agent.actor_optimizer.lr = 1e-3 / (1 + self.global_step)")],
    "`Trainer.select_action` is edited": [("self.rng.uniform(-1, 1,", "self.rng.uniform(0, 1,")],
    "`run_training_loop` is edited": [
        append_line("                result = trainer.step()\n", "trainer.agent.critic.alpha = torch.tensor(0.1)")
    ],
    "`main` is edited": [("        run_training_loop(trainer)", "        run_training_loop(trainer, [Callback()])")],
    "`Trainer.step_and_store` (line": [append_line(STORE, "self.agent.target_entropy *= 0.99")],
    "`Trainer.__init__` (line": [
        append_line("        self.args, self.envs, self.global_step = args, envs, 0\n", "self.get = lambda: self.agent")
    ],
    "Agent.update changes the Python state `agent.count`": [
        append_line(AGENT_INIT, "self.count = 0"),
        (ACTOR_STEP, f"        self.count += 1\n        if self.count % 2:\n    {ACTOR_STEP}"),
    ],
    "Agent.update changes the Python state `agent.critic.alpha`": [
        append_line(ACTOR_STEP, "self.critic.alpha = self.critic.alpha * 0.9")
    ],
    "Agent.update changes the Python state `LOSSES": [
        append_line(GLOBALS, "LOSSES = []"),
        append_line(ACTOR_STEP, "LOSSES.append(actor_loss.detach())"),
    ],
    "Agent.update changes the Python state `agent.log_ent_coef`": [
        append_line(ACTOR_STEP, "self.log_ent_coef.square().backward()")
    ],
    "the trainer changes the Python state `PROGRESS.step`": [
        append_line(GLOBALS, "PROGRESS = {'step': 0}"),
        append_line(STORE, "PROGRESS['step'] = self.global_step"),
    ],
    "randn`": [append_line(ACTOR_STEP, "actor_loss = actor_loss + np.random.randn()")],
    "Agent.update calls `print`": [append_line(ACTOR_STEP, "print('updated')")],
    "Agent.update calls `time`": [append_line(ACTOR_STEP, "actor_loss = actor_loss * time.time()")],
    "tolist`": [append_line(ACTOR_STEP, "actor_loss = actor_loss * (log_prob.tolist()[0] > 1e9)")],
    "as dropout does": [append_line(FIRST_LAYER, "nn.Dropout(0.1),")],
    "`if actor_loss < 1e9:`": [(ACTOR_STEP, f"        if actor_loss < 1e9:\n    {ACTOR_STEP}")],
    "Critic holds `AdamW`": [
        ("Adam(self.nets.parameters(), args.q_lr, eps=1e-8)", "torch.optim.AdamW(self.nets.parameters(), args.q_lr)"),
        (
            "self.optimizer.minimize(loss.sum())",
            "self.optimizer.zero_grad(); loss.sum().backward(); self.optimizer.step()",
        ),
    ],
    "cannot be vectorised": [append_line(ACTOR_STEP, "actor_loss = log_prob[log_prob < 1e9].mean()")],
    "Actor.forward modifies a tensor": [
        append_line(
            "        self.net = build_mlp(obs_dim, args.hidden_size, 2 * action_dim)\n",
            "self.calls = nn.Buffer(torch.zeros(()))",
        ),
        append_line("        log_std = log_std.clamp(-20, 2)\n", "self.calls.add_(1)"),
    ],
    "differs between the seeds": [(AGENT_INIT, "        self.target_entropy = -random.random()\n")],
}


@pytest.mark.parametrize("message", REJECTED_EDITS)
def test_unsupported_edit_is_rejected_by_name(tmp_path, message):
    specs = plan_grid(tmp_path, seeds=[1], script_path=write_edited_script(tmp_path, *REJECTED_EDITS[message]))
    with pytest.raises(InputError, match="--batched cannot run this script") as raised:
        validate_job(specs, JobOptions())
    assert message in str(raised.value)


def test_calls_in_other_threads_are_not_side_effects_of_the_update():
    stream = sac.TolerantStream(sys.stdout)
    thread = threading.Thread(target=stream.write, args=["progress"])
    with reject_side_effects(sac.__name__):
        thread.start()
        thread.join(TIMEOUT)
    with pytest.raises(InputError, match="write calls"), reject_side_effects(sac.__name__):
        stream.write("progress")


def test_supported_edits_give_the_results_of_separate_runs(tmp_path):
    script_path = write_edited_script(
        tmp_path,
        (
            f"{FIRST_LAYER}        nn.ReLU(),\n",
            f"{FIRST_LAYER}        nn.LayerNorm(hidden_size),\n        nn.SiLU(),\n",
        ),
        ("next_q = torch.minimum(q1, q2)", "next_q = torch.minimum(torch.minimum(q1, q2), torch.tensor(-0.1))"),
        ("target.lerp_(param, self.args.tau)", "target.data.copy_(0.1 * param.data + 0.9 * target.data)"),
        ("0.5 * math.log(2 * math.pi)", "0.5 * np.log(2 * np.pi)"),
        append_line(AGENT_INIT, "self.offset = torch.randn(())"),  # differs between the seeds, and is no buffer
        append_line(ACTOR_STEP, "self.actor_optimizer.learning_rate.mul_(0.9); self.critic.alpha.mul_(0.9)"),
        ("next_bonus = -ent_coef * next_log_prob", "next_bonus = self.offset + self.args.alpha * next_log_prob"),
        ("self.buffer.add(*transition)", "self.buffer.add(*transition[:3], 0.1 * transition[3], transition[4])"),
        ("self.rng.integers(len(self.buffer), size", "np.random.randint(len(self.buffer), size"),
    )
    actual, expected = (
        plan_grid(tmp_path / name, "--total-timesteps 50", alphas=(0.5, 0.1), script_path=script_path)[:3]
        for name in ("batched", "plain")
    )
    assert_similar_runs(train_batched(actual), train_separately(expected))


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (
            [append_line(STORE, "self.global_step == 45 and self.export_policy()")],
            "uses the agent's `actor` between two checkpoints",
        ),
        (
            [append_line(GLOBALS, "LATE = []"), append_line(STORE, "self.global_step == 45 and LATE.append(1)")],
            "changes the Python state `LATE",
        ),
    ],
)
def test_edit_that_takes_effect_late_stops_the_run_without_a_checkpoint(tmp_path, edits, message):
    script_path = write_edited_script(tmp_path, *edits)
    (spec,) = train_batched(plan_grid(tmp_path, "--total-timesteps 46", seeds=[1], script_path=script_path))
    assert message in spec.log_path.read_text()
    assert not spec.is_finished
