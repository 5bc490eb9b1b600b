"""Decide which settings distinguish the methods of a report."""

import importlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from .. import InputError
from ..config import INCIDENTAL_KEYS
from ..readers.run import Run
from .methods import SCHEDULE_KEYS, Method, Value, format_value

HASH_KEY = "script_sha256"
SCRIPT_ALGORITHMS = ("sac", "ppo", "trpo")
ALWAYS_LABELLED_KEYS = ("exp_name", *SCHEDULE_KEYS)
LENGTH_KEYS = ("total_timesteps", "n_timesteps")
MAX_LABEL_KEYS = 3  # beyond this, a label omits the keys that others determine
MIN_HASH_DIGITS = 8

Settings = dict[str, Value]
Family = tuple[str, bool]  # an algorithm's name, and whether it is other code of that name


def get_family(method: Method) -> Family:
    return method.algorithm, method.alpha is None


def resolve_ignored_keys(names: Iterable[str], runs: Sequence[Run]) -> set[str]:
    """The keys that --ignore-settings names, in either the flag's or config.json's spelling."""
    known_keys = {key for run in runs for key in (*run.settings, *dict(run.method.settings))}
    keys = {name if name in known_keys else name.replace("-", "_") for name in names}
    if unknown := keys - known_keys - {HASH_KEY, *INCIDENTAL_KEYS}:
        choices = ", ".join(sorted(known_keys)) or "none"
        raise InputError(f"--ignore-settings: no run has the setting {min(unknown)!r}; they have {choices}")
    return keys


def depends_on_length(settings: dict[str, Any]) -> bool:
    """Whether a schedule spans the run, so that a longer run does not pass through the states of a shorter one."""
    has_zoo_schedule = any(isinstance(value, str) and value.startswith("lin_") for value in settings.values())
    return has_zoo_schedule or settings.get("anneal_lr") in (True, "True") or "exploration_fraction" in settings


def normalize_settings(run: Run, ignored_keys: Collection[str], is_truncated: bool) -> Settings:
    """The run's settings as scalars. Null is the same as absent."""
    if is_truncated and not depends_on_length(run.settings):
        ignored_keys = {*ignored_keys, *LENGTH_KEYS}
    return {
        key: format_value(value) if isinstance(value, list | dict) else value
        for key, value in (dict(run.method.settings) | run.settings).items()
        if value is not None and key not in ignored_keys
    }


def import_installed_hash(algorithm: str) -> str:
    return importlib.import_module(f"bivwac_{algorithm}_continuous").SCRIPT_SHA256


def fill_missing_hashes(runs: Sequence[Run], settings: Sequence[Settings]) -> None:
    """A run without a hash counts as the installed script's. That imports torch, so only where others have one."""
    hashed_families = {get_family(run.method) for run, own in zip(runs, settings, strict=True) if HASH_KEY in own}
    for run, own in zip(runs, settings, strict=True):
        algorithm, is_other_code = family = get_family(run.method)
        if HASH_KEY not in own and family in hashed_families and algorithm in SCRIPT_ALGORITHMS and not is_other_code:
            own[HASH_KEY] = import_installed_hash(algorithm)


def abbreviate_hashes(hashes: set[str]) -> dict[str, str]:
    digit_count = MIN_HASH_DIGITS
    while len({value[:digit_count] for value in hashes}) < len(hashes):
        digit_count += 1
    return {value: value[:digit_count] for value in hashes}


def format_values(settings: Settings, keys: Iterable[str]) -> tuple[str, ...]:
    return tuple(format_value(settings.get(key)) for key in keys)


def find_varied_keys(group: Sequence[Settings]) -> list[str]:
    distinct = [dict(items) for items in {tuple(settings.items()) for settings in group}]
    keys = sorted(set().union(*distinct) - {HASH_KEY})
    return [key for key in keys if len({format_value(settings.get(key)) for settings in distinct}) > 1]


def select_label_keys(group: Sequence[Settings], varied_keys: list[str]) -> list[str]:
    """All of `varied_keys`, or, if they are many, a subset that separates the same runs."""
    if len(varied_keys) <= MAX_LABEL_KEYS:
        return varied_keys

    def count_variants(keys: list[str]) -> int:
        return len({format_values(settings, keys) for settings in group})

    keys = [key for key in varied_keys if key in ALWAYS_LABELLED_KEYS]
    while count_variants(keys) < count_variants(varied_keys):
        keys.append(max(varied_keys, key=lambda key: (count_variants([*keys, key]), key == "learning_rate")))
    return keys


def find_main_variant(group: Sequence[Settings], keys: list[str]) -> tuple[str, ...] | None:
    """The values of `keys` that most runs of a group have, provided that every other run can be labelled."""
    values, count = Counter(format_values(settings, keys) for settings in group).most_common(1)[0]
    return values if 2 * count > len(group) and all(key in settings for settings in group for key in keys) else None


def identify_methods(
    runs: Sequence[Run], ignored_keys: Collection[str], is_truncated: bool, notes: list[str]
) -> tuple[list[Method], list[Settings]]:
    """Each run's method, and its values of the settings that vary.

    A setting enters a method if it differs between runs of one algorithm on one environment. One that differs only
    between environments, as a preset's does, stays out, so that a method can be averaged over environments. For the
    same reason, a value that enters a method on one environment does so on all.
    """
    settings = [normalize_settings(run, ignored_keys, is_truncated) for run in runs]
    fill_missing_hashes(runs, settings)
    groups: dict[tuple[Family, str], list[Settings]] = defaultdict(list)
    hashes: dict[Family, set[str]] = defaultdict(set)
    for run, own in zip(runs, settings, strict=True):
        if run.settings:
            groups[get_family(run.method), run.env].append(own)
        if HASH_KEY in own:
            hashes[get_family(run.method)].add(str(own[HASH_KEY]))
    env_counts = Counter(family for family, _ in groups)

    column_keys = set(ALWAYS_LABELLED_KEYS)
    labelled_values: set[tuple[Family, str, str]] = set()
    local_keys = {}  # where whole presets differ: the keys of the label, and the values that need none
    for (family, env), group in groups.items():
        varied_keys = find_varied_keys(group)
        column_keys.update(varied_keys)
        keys = select_label_keys(group, varied_keys)
        if omitted_keys := [key for key in varied_keys if key not in keys]:
            local_keys[family, env] = keys, find_main_variant(group, keys) if env_counts[family] > 1 else None
            notes.append(
                f"The {family[0]} runs on {env} that differ in {', '.join(keys)} also differ in "
                f"{', '.join(omitted_keys)}. The labels omit these; summary.csv has their values."
            )
        else:
            labelled_values |= {(family, key, format_value(own.get(key))) for own in group for key in keys}
    short_hashes = {family: abbreviate_hashes(values) for family, values in hashes.items() if len(values) > 1}
    for (algorithm, _), abbreviations in short_hashes.items():
        column_keys.add(HASH_KEY)
        notes.append(
            f"The {algorithm} runs come from {len(abbreviations)} versions of the script, which count as different "
            f"methods. --ignore-settings {HASH_KEY} pools them."
        )

    methods = []
    for run, own in zip(runs, settings, strict=True):
        family = get_family(run.method)
        keys, main_variant = local_keys.get((family, run.env), ([], None))
        keys = [*ALWAYS_LABELLED_KEYS, *(keys if format_values(own, keys) != main_variant else [])]
        labelled = {key: own[key] for key, _ in run.method.settings if key in own}  # as a CSV's label states them
        column_keys.update(labelled)
        for key, value in sorted(own.items()):
            if key == HASH_KEY and family in short_hashes:
                labelled[key] = short_hashes[family].get(str(value))
            elif key in keys or (family, key, format_value(value)) in labelled_values:
                labelled[key] = value
        methods.append(replace(run.method, settings=tuple(labelled.items())))
    return methods, [{key: value for key, value in own.items() if key in column_keys} for own in settings]
