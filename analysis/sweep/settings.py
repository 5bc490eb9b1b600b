"""Resolve and validate a run's settings through the script's own configuration loader."""

import contextlib
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, get_type_hints

from .. import InputError
from ..results.methods import format_value
from ..scripts import CriticStudy, ReplayTrainer, Script, ScriptArgs, Settings, keep_environment_traceback, load_script
from .axes import format_flag
from .spec import Program, hash_syntax_tree

UNINHERITED_FIELDS = ("seed", "run_dir", "device", "workers")


@dataclass(frozen=True)
class RunSettings:
    args: ScriptArgs
    study: Settings | None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self.args) | (asdict(self.study) if self.study else {})


@dataclass(frozen=True)
class Probe:
    """What building a trainer revealed."""

    resolved_fields: dict[str, Any]  # those that `open_trainer` changed, such as rescale_actions
    buffer_bytes: int
    policy_bytes: int


class SettingsLoader:
    """Parsing takes 12 ms and building a trainer up to a second, so both are cached."""

    def __init__(self, script: Script, study: CriticStudy | None, allow_source_change: bool) -> None:
        self.script, self.study, self.allow_source_change = script, study, allow_source_change
        self.field_types = get_type_hints(script.Args) | (get_type_hints(study.Settings) if study else {})
        self.parsed: dict[tuple[str, ...], RunSettings] = {}
        self.probes: dict[str, Probe] = {}

    def describe_program(self) -> Program:
        path = Path(self.script.__file__)
        arguments = [self.study.__file__, self.script.ALGORITHM] if self.study else [str(path)]
        return Program((sys.executable, *arguments), path, hash_syntax_tree(path))

    def parse_flags(self, flags: Sequence[str]) -> RunSettings:
        if (key := tuple(flags)) not in self.parsed:
            parsed = self.study.parse_args(self.script, flags) if self.study else (self.script.parse_args(flags), None)
            self.parsed[key] = RunSettings(*parsed)
        return self.parsed[key]

    def probe_trainer(self, args: ScriptArgs) -> Probe:
        """Build a trainer, so that the script rejects an environment now instead of in every run."""
        # A cluster's login node has no GPU.
        args = replace(args, alpha=0.5, seed=0, run_dir=None, device="cpu", compile=False, threads=1)
        if (key := repr(args)) not in self.probes:
            with keep_environment_traceback():
                with self.script.open_trainer(args) as trainer:
                    arrays = vars(trainer.buffer).values() if isinstance(trainer, ReplayTrainer) else ()
                    self.probes[key] = Probe(
                        find_differences(asdict(trainer.args), asdict(args)),
                        buffer_bytes=sum(getattr(array, "nbytes", 0) for array in arrays),
                        policy_bytes=sum(array.nbytes for array in trainer.export_policy().values()),
                    )
                if self.study:
                    self.study.validate_restorable(self.script, args)
        return self.probes[key]

    def resolve_flags(self, flags: Sequence[str]) -> RunSettings:
        """The settings that a run with these flags would train with."""
        settings = self.parse_flags(flags)
        return replace(settings, args=replace(settings.args, **self.probe_trainer(settings.args).resolved_fields))

    def read_checkpoint_config(self, directory: Path) -> dict[str, Any] | None:
        with contextlib.suppress(self.script.ConfigurationError):  # a damaged run fails alone, once it is started
            return self.script.read_file(directory / "checkpoint.pt", "run", mmap=True)["config"]
        return None

    def validate_resume(self, settings: RunSettings, seed: int, directory: Path, config: Mapping[str, Any]) -> None:
        """Reject a directory that holds another run. A finished run is never started, so its script cannot."""
        saved_hash = config.get("script_sha256") or load_script(self.script.ALGORITHM).SCRIPT_SHA256
        if saved_hash != self.script.SCRIPT_SHA256 and not self.allow_source_change:
            raise InputError(
                f"{directory} was trained by another source than {self.script.__file__}: script_sha256 is "
                f"{saved_hash[:8]}, not {self.script.SCRIPT_SHA256[:8]}. Name that source with --script, separate the "
                "new runs with another --out or with -- --exp-name NAME, or pass --allow-source-change"
            )
        try:
            self.script.validate_resume(replace(settings.args, seed=seed), config)
            if self.study:
                self.study.validate_study_resume(settings.study, config)
        except self.script.ConfigurationError as error:
            raise InputError(f"{directory}: {error}. Choose another --out, or use --vary") from None

    def find_omitted_flags(self, flags: Sequence[str], saved: RunSettings) -> list[str]:
        """What a new run needs besides `flags` to get the settings of an existing run."""
        omitted = ["--preset", saved.args.preset] if saved.args.preset != self.parse_flags(flags).args.preset else []
        differences = find_differences(saved.to_dict(), self.resolve_flags([*omitted, *flags]).to_dict())
        for name, value in differences.items():
            if name not in UNINHERITED_FIELDS:
                omitted += format_flag(name, self.field_types[name], format_value(value))
        return omitted


def find_differences(actual: Mapping[str, Any], reference: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in actual.items() if value != reference[name]}


def get_config_key(config: Mapping[str, Any]) -> str:
    """Equal for the seeds of one configuration."""
    return json.dumps({name: value for name, value in config.items() if name not in ("seed", "run_dir", "run_id")})
