"""Train a grid of environments, alphas and seeds. The same command again finishes what is missing.

Flags after -- go to the training script:  sweep sac --env-ids Hopper-v4 --out runs/short -- --total-timesteps 100000
"""

import itertools
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from .. import InputError
from ..results import published
from ..scripts import Algorithm, Script, open_script
from .grid import plan_runs
from .local import LocalRunner
from .runner import Runner, supervise_runs
from .slurm import SlurmRunner, parse_slurm_options
from .spec import RunSpec, drop_buffer, estimate_disk_bytes


@dataclass(frozen=True)
class Args:
    algorithm: tyro.conf.Positional[Algorithm]
    """the script to run"""
    out: Path
    """the directory that holds the run directories, and their logs under logs/"""
    env_ids: tuple[str, ...] = ()
    """the environments"""
    alphas: tuple[float, ...] = published.ALPHAS
    """the weights of the squared bias; 0.5 is the baseline"""
    seeds: tuple[int, ...] = ()
    """the seeds; without any, 1 to 5"""
    vary: tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]] = ()
    """more axes, for any flag of the script: batch-size=64,256 autotune=true,false"""
    grid: Literal["table1"] | None = None
    """table1: the paper's five environments, presets and 20 seeds; --env-ids, --alphas and --seeds narrow it"""
    script: Path | None = None
    """an edited copy of the script to run"""
    allow_source_change: bool = False
    """continue runs that another version of the script's source began"""
    correction: bool = False
    """train with the corrected critic"""
    study: bool = False
    """make each run a critic study; the flags after -- then go to critic_compare.py"""
    shadow_alphas: tuple[float, ...] = ()
    """the alphas of the study's shadow critics; implies --study"""
    drop_buffers: bool = False
    """remove the replay buffer of each finished run, which then cannot be extended"""
    batched: bool = False
    """train the SAC runs as one job on one device, with one batched update for all; meant for a GPU"""
    tf32: bool = False
    """with --batched on CUDA: round the inputs of matmuls to TensorFloat-32"""
    gpus: int = 1
    """with --batched on Slurm: divide the runs between this many jobs, each with one GPU"""
    workers: int | None = None
    """the most runs at once (None: one for each core, within the free memory; 256 on Slurm or with --batched)"""
    partition: str | None = None
    """submit to this Slurm partition instead of running here"""
    slurm_minutes: int = 720
    """each job's time limit; a run that needs longer is requeued and resumes"""
    slurm_options: tuple[str, ...] = ()
    """more options for sbatch, such as account=lab gres=gpu:1 mem=8G"""
    dry_run: bool = False
    """list the runs and the disk space that they need, and start nothing"""


def format_bytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def find_existing_ancestor(path: Path) -> Path:
    return next(ancestor for ancestor in (path.resolve(), *path.resolve().parents) if ancestor.exists())


def validate_args(args: Args) -> None:
    if not (args.env_ids or args.grid) or not args.alphas:
        raise InputError("name the environments with --env-ids, or a grid with --grid; and at least one of --alphas")
    if args.workers is not None and args.workers < 1:
        raise InputError(f"--workers must be at least 1, not {args.workers}")
    if args.slurm_minutes < 5:
        raise InputError("--slurm-minutes must be at least 5: a job stops up to three minutes before its limit")
    if args.batched and (args.algorithm != "sac" or args.study or args.shadow_alphas):
        raise InputError("--batched trains SAC only, and no critic study")
    if args.tf32 and not args.batched:
        raise InputError("--tf32 needs --batched")
    if args.gpus < 1 or (args.gpus > 1 and not (args.batched and args.partition)):
        raise InputError(f"--gpus must be 1, or more with --batched and --partition, not {args.gpus}")
    parse_slurm_options(args.slurm_options)
    if not (ancestor := find_existing_ancestor(args.out)).is_dir():
        raise InputError(f"--out {args.out} cannot be a directory: {ancestor} is a file")


def create_specs(args: Args, script_flags: Sequence[str]) -> list[RunSpec]:
    flags = ["--preset", "paper"] if args.grid else []  # first, so that the user's flags override it
    flags += [*script_flags, *["--correction"] * args.correction]
    flags += ["--shadow-alphas", *map(str, args.shadow_alphas)] if args.shadow_alphas else []
    return plan_runs(
        args.algorithm,
        args.env_ids or tuple(published.TABLE_1),
        args.alphas,
        args.seeds or range(1, 1 + (published.SEEDS if args.grid else 5)),
        flags,
        args.out,
        axes=list(itertools.chain(*args.vary)),
        script_path=args.script,
        is_study=args.study,
        allow_source_change=args.allow_source_change,
    )


def create_runner(args: Args, specs: Sequence[RunSpec]) -> Runner:
    options = {"partition": args.partition or ""} | parse_slurm_options(args.slurm_options)
    if args.batched:
        from .batched.job import JobOptions, validate_job  # imported late, because it imports torch
        from .batched.runner import BatchedRunner, BatchedSlurmRunner

        job_options = JobOptions(args.workers, args.drop_buffers, args.tf32)
        validate_job(specs, job_options)
        if args.partition is None:
            return BatchedRunner(specs, job_options)
        return BatchedSlurmRunner(specs, job_options, args.gpus, options, args.slurm_minutes)
    if args.partition is None:
        return LocalRunner(specs, args.workers, args.drop_buffers)
    return SlurmRunner(specs, args.workers, args.drop_buffers, options, args.slurm_minutes)


def read_log_tail(path: Path) -> str:
    lines = path.read_text(encoding="utf-8", errors="replace").strip().splitlines() if path.exists() else []
    return " ".join(lines[-2:])[-300:]


def train_runs(args: Args, script: Script, specs: Sequence[RunSpec]) -> int:
    """Train the unfinished runs `specs`, or under --dry-run only state their needs. Return the exit status."""
    for flags in dict.fromkeys(spec.inherited_flags for spec in specs if spec.inherited_flags):
        print(f"New runs take these settings from the existing ones: {shlex.join(flags)}")
    runner = create_runner(args, specs)
    needed = estimate_disk_bytes(specs, runner.worker_count, args.drop_buffers)
    free = shutil.disk_usage(find_existing_ancestor(args.out)).free
    print(
        f"With {runner.worker_count} at a time they need about {format_bytes(needed)} of disk; "
        f"{format_bytes(free)} is free."
    )
    if args.dry_run:
        return 0
    if needed > free:
        hint = "fewer --workers" if args.drop_buffers else "--drop-buffers"
        raise InputError(f"the disk would fill up; use {hint}, fewer seeds at a time, or another --out")

    specs[0].log_path.parent.mkdir(parents=True, exist_ok=True)
    if stop_signal := supervise_runs(script, runner, specs):
        print("Stopped. The same command continues the sweep.", file=sys.stderr)
        return 128 + stop_signal
    if failed := [spec for spec in specs if not spec.is_finished]:
        print(f"{len(failed)} of {len(specs)} runs failed. The same command retries them.", file=sys.stderr)
        for spec in failed:
            lines = [spec.name, f"log: {spec.log_path}", read_log_tail(spec.log_path), runner.describe_failure(spec)]
            print(*filter(None, lines), sep="\n    ", file=sys.stderr)
        return 1
    if args.drop_buffers:  # repeated here, where an error that a worker met is visible
        for spec in specs:
            drop_buffer(spec)
    return 0


def main(argv: list[str], prog: str) -> int:
    separator_index = argv.index("--") if "--" in argv else len(argv)
    args = tyro.cli(Args, args=argv[:separator_index], prog=prog, description=__doc__)
    validate_args(args)
    # The script's handler also discards output that cannot be written, as after `| head` or a closed terminal.
    with open_script(args.algorithm) as script, script.handle_cli_errors():
        specs = create_specs(args, argv[separator_index + 1 :])
        unfinished = [spec for spec in specs if not spec.is_finished]
        print(f"{len(specs)} runs in {args.out}: {len(specs) - len(unfinished)} finished, {len(unfinished)} to do.")
        if args.drop_buffers and not args.dry_run:
            for spec in specs:
                drop_buffer(spec)
        status = train_runs(args, script, unfinished) if unfinished else 0
        if args.dry_run:
            for spec in specs:
                print(f"{'finished' if spec.is_finished else 'to do':8}  {shlex.join(spec.command)}")
        elif status == 0:
            report_command = shlex.join(["report", str(args.out), "--out", str(args.out / "report")])
            print(f"All runs are finished. Next: {prog.removesuffix(' sweep')} {report_command}")
    return status
