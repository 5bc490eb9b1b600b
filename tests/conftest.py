import sys

import pytest
import torch
from support import ALGORITHMS, CLEANUP, SCRIPTS
from tensorboard.summary.writer import event_file_writer

# Event files are read in name order. Those that one process opens within a second differ only in this counter, which
# must therefore keep its number of digits.
event_file_writer._global_uid = event_file_writer.AtomicCounter(10**6)


@pytest.fixture(params=SCRIPTS, ids=ALGORITHMS)
def script(request):
    return request.param


@pytest.fixture(params=SCRIPTS[1:], ids=ALGORITHMS[1:])
def on_policy(request):
    return request.param


@pytest.fixture(autouse=True)
def isolate_process_state(monkeypatch):
    """Undo what a script's `main` does to the process, and keep wandb offline."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    torch.set_num_threads(1)
    with CLEANUP:
        yield
    torch.set_flush_denormal(False)
    torch.backends.mkldnn.matmul.fp32_precision = "none"
    if "torch._dynamo.convert_frame" in sys.modules:
        torch.compiler.reset()  # the recompile limit counts the graphs of all agents in a process
