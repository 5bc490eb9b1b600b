"""Each script stands alone, and what they must therefore repeat is the same in all."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import (
    ROOT,
    TIMEOUT,
    build_flags,
    ppo,
    read_episodes,
    sac,
    trpo,
)

TRPO_ONLY = {"Args", "get_preset", "Critic", "Agent", "Trainer", "get_matmul_size"}
SAC_ONLY = TRPO_ONLY | {
    "build_mlp",
    "Actor",
    "convert_action",
    "Policy",
    "Batch",
    "StepResult",
    "resolve_args",
    "Linear",
    "NumpyActor",
    "build_numpy_actor",
}


def extract_definitions(script):
    source = Path(script.__file__).read_text()
    return {node.name: ast.get_source_segment(source, node) for node in ast.parse(source).body if hasattr(node, "name")}


@pytest.mark.parametrize(("other", "own"), [(sac, SAC_ONLY), (trpo, TRPO_ONLY)], ids=["sac", "trpo"])
def test_repeated_definitions_are_identical(other, own):
    actual, expected = extract_definitions(ppo), extract_definitions(other)
    assert {name for name in actual.keys() & expected.keys() if actual[name] != expected[name]} == own
    assert len({Path(s.__file__).read_text().split("# From here on")[1] for s in (ppo, other)}) == 1


def test_imports_are_declared_in_the_header(script):
    source = Path(script.__file__).read_text()
    header = source.split("# /// script\n")[1].split("# ///")[0]
    declared = tomllib.loads(header.replace("# ", ""))["dependencies"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert set(declared) <= set(project)
    nodes = list(ast.walk(ast.parse(source)))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    for name in {module.split(".")[0] for module in modules} - sys.stdlib_module_names - {"wandb"}:  # --track only
        assert any(name in line for line in declared), name
    assert not re.search(r"torch\._inductor|torch\.fx|__class__", source)


def test_runs_alone_in_an_empty_directory(script, tmp_path):
    copied = shutil.copy(script.__file__, tmp_path)
    command = [sys.executable, copied, *build_flags(script, "--env-id", "HalfCheetah-v4")]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True, timeout=TIMEOUT)
    (directory,) = (tmp_path / "runs").iterdir()
    assert {path.name for path in tmp_path.iterdir()} == {Path(copied).name, "runs"}  # no MUJOCO_LOG.TXT
    assert read_episodes(directory) == []
    assert directory.name in result.stdout
    assert result.stderr == ""
