"""Run the code blocks of docs/copying.md."""

import ast
import importlib
import os
import re
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import stable_baselines3
import torch

ROOT = Path(__file__).resolve().parents[1]
PAGE = (ROOT / "docs/copying.md").read_text(encoding="utf-8")
FOUND = re.findall(r"^#+ ([^\n]+)\n(?:(?!^#).)*?^```\w+\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)
BLOCKS = dict(FOUND)  # by the heading above each
FUNCTIONS = BLOCKS["The two functions"]


def execute_blocks(*sources, **names):
    exec("\n".join([FUNCTIONS, *sources]), names)
    return SimpleNamespace(**names)


def split_diff(heading):
    """A diff's old lines and its new ones."""
    return ["\n".join(line[1:] for line in BLOCKS[heading].splitlines() if line[0] == sign) for sign in "-+"]


def test_no_block_is_left_without_a_test():
    assert PAGE.count("```") == 2 * len(FOUND) == 2 * len(BLOCKS)
    source = "".join(path.read_text("utf-8") for path in (Path(__file__), ROOT / "tests/training/test_policy.py"))
    assert [heading for heading in BLOCKS if f'"{heading}"' not in source] == []


def test_the_functions_are_those_of_the_scripts():
    def dump_functions(source):
        return [ast.dump(node) for node in ast.parse(source).body if getattr(node, "name", "").startswith("bivwac_")]

    assert len(dump_functions(FUNCTIONS)) == 2
    assert dump_functions(FUNCTIONS) == dump_functions((ROOT / "bivwac_sac_continuous.py").read_text(encoding="utf-8"))


def test_readme_loss_equals_the_function_and_rejects_broadcasting():
    (block,) = re.findall(r"^```python\n(.*?)^```$", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE | re.DOTALL)
    prediction, target = torch.tensor([2.0, 1.0, 10.0]), torch.tensor([1.0, -1.0, 4.0])
    for shape in ([3], [3, 1]):
        result = execute_blocks(block, prediction=prediction.view(shape), target=target.view(shape), alpha=0.25)
        assert result.loss.item() == pytest.approx(5.75)
    with pytest.raises(AssertionError):
        execute_blocks(block, prediction=prediction.unsqueeze(1), target=target, alpha=0.25)


def evaluate_cleanrl(lines, alpha):
    """The loss that these lines give, and its gradient. The residuals are 1, 3, 5, 7, doubled in the second twin."""
    target = torch.tensor([2.0, -1.0, 0.0, 4.0])
    value = (target + torch.tensor([1.0, 3.0, 5.0, 7.0])).requires_grad_()
    clipped = torch.stack([value[0], target[1] + 2, target[2] + 9, value[3]])  # worse in the third sample alone
    errors = (value - target).square(), (clipped - target).square()
    names = {"F": torch.nn.functional, "args": SimpleNamespace(bivwac_alpha=alpha)}
    names |= {"qf1_a_values": value, "qf2_a_values": 2 * value - target, "next_q_value": target}
    names |= {"newvalue": value, "b_returns": target.flip(0), "mb_inds": [3, 2, 1, 0], "v_clipped": clipped}
    names |= {"v_loss_unclipped": errors[0], "v_loss_clipped": errors[1], "v_loss_max": torch.max(*errors)}
    result = execute_blocks(lines, **names)
    loss = result.v_loss if hasattr(result, "v_loss") else result.qf1_loss + result.qf2_loss
    return loss, torch.autograd.grad(loss, value)[0]


@pytest.mark.parametrize(
    ("heading", "expected"),
    [
        ("CleanRL SAC and TD3", 2 * (16 / 4 + 5 * 3 / 4) * (1 + 4)),  # mean 4, variance 5
        ("CleanRL PPO", 16 / 4 + 5 * 3 / 4),
        ("CleanRL PPO with value clipping", 25 / 4 + 10 * 3 / 4),  # 1, 3, 9, 7: mean 5, variance 10
    ],
)
def test_cleanrl_lines(heading, expected):
    old, new = split_diff(heading)
    torch.testing.assert_close(evaluate_cleanrl(new, 0.5), evaluate_cleanrl(old, None))
    assert evaluate_cleanrl(new, 0.25)[0].item() == pytest.approx(expected)


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """Do in an empty project what the page says, to the installed library's source."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    execute_blocks(BLOCKS["Stable-Baselines3"])
    for module, heading in {"my_sac": "Stable-Baselines3 SAC", "my_ppo": "Stable-Baselines3 PPO"}.items():
        path, (old, new) = tmp_path / f"{module}.py", split_diff(heading)
        source = path.read_text(encoding="utf-8")
        assert source.count(old) == 1
        path.write_text(source.replace(old, new).replace("\nclass ", f"\n{FUNCTIONS}\n\nclass ", 1), encoding="utf-8")
    importlib.invalidate_caches()
    yield {"SAC": importlib.import_module("my_sac").SAC, "PPO": importlib.import_module("my_ppo").PPO}
    del sys.modules["my_sac"], sys.modules["my_ppo"]


@pytest.mark.parametrize(("name", "options"), [("SAC", {"learning_starts": 56}), ("PPO", {"n_steps": 64})])
def test_stable_baselines3_is_unchanged_at_one_half_and_changed_at_zero(copies, name, options):
    def measure_change(algorithm, alpha):
        # SGD, because Adam would hide a wrong factor.
        policy = {"net_arch": [16], "optimizer_class": torch.optim.SGD}
        model = algorithm("MlpPolicy", "Pendulum-v1", seed=0, device="cpu", policy_kwargs=policy, **options)
        model.bivwac_alpha = alpha
        before = model.policy.parameters_to_vector()
        return torch.tensor(model.learn(64).policy.parameters_to_vector() - before)

    original = measure_change(getattr(stable_baselines3, name), None)
    assert (measure_change(copies[name], 0.5) - original).norm() < 1e-3 * original.norm()
    assert (measure_change(copies[name], 0.0) - original).norm() > 0.1 * original.norm()


def test_the_copies_train_and_keep_their_alpha(copies):
    models = execute_blocks(BLOCKS["Training with the copies"])
    for model, alpha in (models.sac, 1e-4), (models.ppo, 0.01):
        assert model._n_updates > 0
        model.save("model.zip")
        assert type(model).load("model.zip").bivwac_alpha == alpha


def test_twins_keep_their_own_levels():
    target = torch.tensor([2.0, -1.0])
    q1, q2 = target + torch.tensor([1.0, 3.0]), target + torch.tensor([8.0, 12.0])
    assert execute_blocks(BLOCKS["Twin critics"]).twin_loss(q1, q2, target, 0.25) == (4 + 100) / 4 + (1 + 4) * 3 / 4


# The critic w·x, at w = 1, has the residuals 1, 3, 5, 7. At α = ¼ the gradient is
# 2α·mean(e)·mean(x) + 2(1 − α)·Cov(e, x) = ½ · 4 · 2.5 + 1.5 · 2.5.
OBS, TARGET, GRADIENT = [[1.0], [2.0], [3.0], [4.0]], [0.0, -1.0, -2.0, -3.0], 8.75


@pytest.mark.parametrize("piece_size", [1, 2, 3])
def test_accumulation_gives_the_whole_batchs_gradient(piece_size):
    weight = torch.ones(1, requires_grad=True)
    accumulate = execute_blocks(BLOCKS["Gradient accumulation"]).accumulate
    accumulate(lambda obs: obs @ weight, torch.tensor(OBS), torch.tensor(TARGET), 0.25, piece_size)
    assert weight.grad.item() == pytest.approx(GRADIENT)


@pytest.mark.slow
def test_two_ranks_give_the_whole_batchs_gradient(tmp_path):
    rank_program = f"""
        import os, sys
        rank = int(sys.argv[1])
        torch.distributed.init_process_group("gloo", {(tmp_path / "store").as_uri()!r}, rank=rank, world_size=2)
        critic = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(critic.weight)
        parallel = torch.nn.parallel.DistributedDataParallel(critic)
        obs, target = (torch.tensor(column).chunk(2)[rank] for column in ({OBS}, {TARGET}))
        distributed_loss(parallel(obs).flatten(), target, 0.25).backward()
        print(critic.weight.grad.item(), flush=True)
        torch.distributed.barrier()
        os._exit(0)  # tearing down a gloo group can deadlock with its worker thread
    """
    command = [sys.executable, "-c", "\n".join([FUNCTIONS, BLOCKS["Several GPUs"], textwrap.dedent(rank_program)])]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback}
    ranks = [subprocess.Popen([*command, rank], env=environment, stdout=subprocess.PIPE) for rank in "01"]
    try:
        gradients = [float(rank.communicate(timeout=120)[0].split()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert gradients == pytest.approx([GRADIENT, GRADIENT])
