"""Expand a grid into run specifications, and reconcile it with the runs that its directory already holds."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import InputError
from ..config import read_json
from ..results.methods import format_value
from ..scripts import load_critic_study, open_script
from .axes import format_name_prefix, get_field_name, parse_variants
from .settings import RunSettings, SettingsLoader, get_config_key
from .spec import RunSpec


@dataclass(frozen=True)
class GridPoint:
    """A combination of all axes except the seed."""

    name_prefix: str
    env_id: str
    variant: tuple[str, ...]  # the flags of --vary
    flags: tuple[str, ...]

    def get_directory(self, output_directory: Path, seed: int) -> Path:
        return output_directory.resolve() / f"{self.name_prefix}__seed{seed}"

    def compute_similarity(self, other: "GridPoint") -> tuple[bool, ...]:
        return self.env_id == other.env_id, self.variant == other.variant, self == other


def expand_grid(
    loader: SettingsLoader, env_ids: Sequence[str], alphas: Sequence[float], axes: Sequence[str], flags: Sequence[str]
) -> list[GridPoint]:
    varied_names, variants = parse_variants(axes, loader.field_types, flags)
    points: dict[str, GridPoint] = {}
    for env_id, variant, alpha in itertools.product(env_ids, variants, alphas):
        point_flags = (*flags, *variant, "--env-id", env_id, "--alpha", format_value(alpha))
        settings = loader.parse_flags(point_flags)
        prefix = format_name_prefix(loader.script.ALGORITHM, settings.to_dict(), varied_names, bool(loader.study))
        first = points.setdefault(prefix, GridPoint(prefix, env_id, tuple(variant), point_flags))
        if loader.parse_flags(first.flags) != settings:  # equal settings are two spellings of one value
            raise InputError(f"two runs would share the directory name {prefix}; sweep them into different --out")
    return list(points.values())


def load_existing_runs(
    loader: SettingsLoader, point: GridPoint, seeds: Sequence[int], output_directory: Path
) -> dict[int, RunSettings]:
    """The validated settings of each seed that has a checkpoint. Seeds with equal config.json share one load."""
    loaded: dict[str, RunSettings] = {}
    existing = {}
    for seed in seeds:
        directory = point.get_directory(output_directory, seed)
        if not (directory / "checkpoint.pt").exists():
            continue
        config = read_json(directory / "config.json") if (directory / "config.json").exists() else {}
        key = get_config_key(config) if config.get("seed") == seed else str(directory)
        if key not in loaded and (checkpoint_config := loader.read_checkpoint_config(directory)):
            loaded[key] = loader.resolve_flags([*point.flags, "--run-dir", str(directory)])
            loader.validate_resume(loaded[key], seed, directory, checkpoint_config)
        if key in loaded:
            existing[seed] = loaded[key]
    return existing


def plan_runs(
    algorithm: str,
    env_ids: Sequence[str],
    alphas: Sequence[float],
    seeds: Sequence[int],
    flags: Sequence[str],
    output_directory: Path,
    *,
    axes: Sequence[str] = (),
    script_path: Path | None = None,
    is_study: bool = False,
    allow_source_change: bool = False,
) -> list[RunSpec]:
    """The runs of a grid, ordered by seed so that an early report covers every method.

    A flag that is not given takes its saved value in an existing run, and in a new run the value of the most similar
    existing one. So a sweep stays uniform when a flag is omitted or a default has changed.
    """
    given_names = {get_field_name(flag) for flag in flags if flag.startswith("--")} | {*map(get_field_name, axes)}
    is_study |= "shadow_alphas" in given_names
    if is_study and script_path:
        raise InputError("--script cannot be combined with --study: critic_compare.py imports the installed scripts")
    if is_study and "workers" not in given_names:
        flags = [*flags, "--workers", "1"]  # by default each study would use every core
    seeds = list(dict.fromkeys(seeds))

    with open_script(algorithm, script_path) as script:
        loader = SettingsLoader(script, load_critic_study() if is_study else None, allow_source_change)
        program, points = loader.describe_program(), expand_grid(loader, env_ids, alphas, axes, flags)
        for seed in (min(seeds), max(seeds)):
            loader.parse_flags([*points[0].flags, f"--seed={seed}"])
        existing = {point: load_existing_runs(loader, point, seeds, output_directory) for point in points}
        started_points = [point for point in points if existing[point]]

        specs = []
        for seed, point in itertools.product(seeds, points):
            directory, inherited = point.get_directory(output_directory, seed), []
            if (settings := existing[point].get(seed)) is None:
                if donor := max(started_points, key=point.compute_similarity, default=None):
                    inherited = loader.find_omitted_flags(donor.flags, next(iter(existing[donor].values())))
                settings = loader.resolve_flags([*inherited, *point.flags])
                if (directory / "config.json").exists():  # its checkpoint is deleted or damaged
                    loader.validate_resume(settings, seed, directory, read_json(directory / "config.json"))
            args, probe = settings.args, loader.probe_trainer(settings.args)
            snapshot_count = args.total_timesteps // args.snapshot_frequency if args.snapshot_frequency else 0
            spec = RunSpec(
                directory,
                program,
                flags=(*inherited, *point.flags, "--seed", str(seed), "--run-dir", str(directory)),
                total_timesteps=args.total_timesteps,
                core_count=max(args.threads, settings.to_dict().get("workers") or 1),
                buffer_bytes=probe.buffer_bytes,
                snapshot_bytes=snapshot_count * probe.policy_bytes,
                inherited_flags=tuple(inherited),
            )
            specs.append(spec)
    return specs
