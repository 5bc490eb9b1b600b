"""The project as pip installs it, used from a directory outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from analysis_helpers import ROOT

MODULES = {"bivwac_sac_continuous", "bivwac_ppo_continuous", "bivwac_trpo_continuous", "critic_compare"}


def list_sources(package):
    return {path.relative_to(package) for path in package.rglob("*.py")}


@pytest.mark.slow
def test_the_installed_commands_train_and_report(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for directory in ("analysis", "tests"):  # a copy, since a build leaves files behind
        shutil.copytree(ROOT / directory, source / directory)
    for path in [ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("*.py")]:
        shutil.copy(path, source)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True, timeout=300)

    names = {path.stem for path in site.iterdir() if path.suffix != ".dist-info"}
    assert names - {"bin", "__pycache__"} == {*MODULES, "bivwac_analysis"}
    assert list_sources(site / "bivwac_analysis") == list_sources(ROOT / "analysis")

    def run_command(command):
        program, *flags = command.split()
        environment = os.environ | {"PYTHONPATH": str(site), "PYTHONIOENCODING": "ascii"}
        argv = [site / "bin" / program, *flags]
        return subprocess.check_output(argv, cwd=tmp_path, env=environment, text=True, timeout=300)

    short = "--total-timesteps 256 --num-steps 256 --no-compile"
    output = run_command(
        f"bivwac-analysis sweep ppo --env-ids Pendulum-v1 --alphas 0.1 --seeds 1 --out runs -- {short}"
    )
    assert "ppo alpha=0.1" in run_command(output.split("Next: ")[1])
    assert (tmp_path / "runs/report/summary.csv").exists()
