"""Helpers that run `sweep` and `evaluate`, and that write edited copies of the scripts."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from support import CLEANUP, ROOT

from analysis.__main__ import main

ECHO = "analysis_envs:Echo-v0"
SILU_EDIT = ("nn.ReLU()", "nn.SiLU()")  # another Actor with the same parameters
LOSS_EDIT = ("return alpha * bias.square()", "return 2 * alpha * bias.square()")  # the same Actor


def run_command(*arguments):
    """Run a command in this process and return its exit status."""
    try:
        return main([*map(str, arguments)])
    except SystemExit as stop:
        return stop.code


def kill_process_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def launch_command(*arguments, **options):
    """Start a command in a process group of its own, which is killed after the test."""
    command = [sys.executable, "-m", "analysis", *map(str, arguments)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    process = CLEANUP.enter_context(subprocess.Popen(command, cwd=ROOT, start_new_session=True, **options))
    CLEANUP.callback(kill_process_group, process)
    return process


def write_edited_script(script, path, *replacements):
    source = Path(script.__file__).read_text(encoding="utf-8")
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new)
    path.write_text(source, encoding="utf-8")
    return path
