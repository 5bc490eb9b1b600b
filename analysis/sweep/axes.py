"""The extra axes of --vary, the flags that set a field, and the directory names of runs."""

import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from .. import InputError
from ..results.methods import format_value

SWEEP_FLAGS = {"env_id": "--env-ids", "alpha": "--alphas", "seed": "--seeds", "run_dir": "--out"}
MAX_NAME_BYTES = 220  # file names end at 255 bytes, and the log's name adds a suffix


def get_field_name(flag: str) -> str:
    return flag.partition("=")[0].removeprefix("--").replace("-", "_")


def get_flag_name(field_name: str) -> str:
    return f"--{field_name.replace('_', '-')}"


def split_values(text: str) -> list[str]:
    """Split at commas, except inside a JSON object, array or string. A JSON string loses its quotes."""
    values = []
    while True:
        text = text.lstrip()
        decoded, end = json.JSONDecoder().raw_decode(text) if text.startswith(("{", "[", '"')) else (None, 0)
        suffix, comma, remainder = text[end:].partition(",")
        values.append((decoded if isinstance(decoded, str) else text[:end]) + suffix.rstrip())
        if not comma:
            return values
        text = remainder


def format_flag(field_name: str, field_type: Any, value: str) -> list[str]:
    """The arguments that set a field to `value`, which is in JSON's spelling or in the command line's."""
    flag = get_flag_name(field_name)
    types = get_args(field_type) if get_origin(field_type) in (Union, UnionType) else (field_type,)
    if field_type is bool:
        if value.lower() not in ("true", "false"):
            raise InputError(f"--vary {flag[2:]} takes true and false, not {value!r}")
        return [flag if value.lower() == "true" else f"--no-{flag[2:]}"]
    if NoneType in types and value.lower() in ("none", "null"):
        return [f"{flag}=None"]
    if bool in types:
        return [f"{flag}={value.capitalize()}"]
    if any(get_origin(member) not in (None, Literal) for member in types):  # a sequence: [64,64] or "64 64"
        with contextlib.suppress(ValueError, TypeError):
            return [flag, *map(str, json.loads(value))]
        return [flag, *value.split()]
    return [f"{flag}={value}"]


def parse_variants(
    axes: Sequence[str], field_types: Mapping[str, Any], flags: Sequence[str]
) -> tuple[list[str], list[list[str]]]:
    """The varied fields, sorted, and the flags of each combination of their values."""
    fixed_names = {get_field_name(flag) for flag in flags if flag.startswith("--")}
    if reserved := sorted(fixed_names & SWEEP_FLAGS.keys()):
        flag, replacement = get_flag_name(reserved[0]), SWEEP_FLAGS[reserved[0]]
        raise InputError(f"the sweep sets {flag} for each run; use {replacement} before the --")
    choices: dict[str, list[list[str]]] = {}
    for axis in axes:
        label, _, text = axis.partition("=")
        name = get_field_name(label)
        try:
            values = split_values(text)
        except ValueError as error:
            raise InputError(f"--vary {axis} holds invalid JSON: {error}") from None
        if not all(values):
            raise InputError(f"--vary takes FLAG=VALUE,VALUE,... without empty values, not {axis}")
        if name in SWEEP_FLAGS:
            raise InputError(f"--vary {label}: use {SWEEP_FLAGS[name]} instead")
        if name not in field_types:
            raise InputError(f"--vary {label}: the script has no setting {name}")
        if name in choices or {name, f"no_{name}"} & fixed_names:
            raise InputError(f"--vary {label}: {get_flag_name(name)} is given twice")
        choices[name] = [format_flag(name, field_types[name], value) for value in values]
    combinations = itertools.product(*choices.values())
    return sorted(choices), [list(itertools.chain(*combination)) for combination in combinations]


def abbreviate_text(text: str, length: int) -> str:
    """A prefix of `text` in safe characters, made unique by a hash of the whole."""
    prefix = re.sub(r"[^A-Za-z0-9.+-]+", "_", text).strip("_")[:length]
    return f"{prefix}-{hashlib.sha256(text.encode(errors='surrogateescape')).hexdigest()[:8]}"


def format_name_part(value: Any) -> str:
    """Different values give different parts, on a case-insensitive file system too."""
    text = format_value(value)
    is_safe = len(text) <= 32 and re.fullmatch(r"[a-z0-9.+-]+(_[a-z0-9.+-]+)*", text)
    return text if is_safe else abbreviate_text(text, 24)


def format_name_prefix(algorithm: str, values: Mapping[str, Any], varied_names: Sequence[str], is_study: bool) -> str:
    """A run's directory name up to its seed. `values` holds the run's settings."""
    parts = [values["env_id"], algorithm]
    parts += [format_name_part(values["exp_name"])] if values["exp_name"] else []
    parts += [f"alpha{format_value(values['alpha'])}", *["corrected"] * values["correction"], *["study"] * is_study]
    axis_names = [name for name in varied_names if name not in ("exp_name", "correction")]
    parts += [f"{name}-{format_name_part(values[name])}" for name in axis_names]
    prefix = re.sub(r"[^\w.+-]", "_", "__".join(parts))
    return prefix if len(prefix.encode()) <= MAX_NAME_BYTES else abbreviate_text(prefix, MAX_NAME_BYTES - 9)
