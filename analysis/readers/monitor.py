"""Read Stable-Baselines3's monitor files, and group them into runs."""

import codecs
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from .. import InputError
from ..results.methods import Method
from .csv_log import parse_log
from .monitor_paths import ENV_ID, NAMED_SEED, SEPARATORS, RunName, get_stem, parse_run_path
from .run import UNKNOWN_ENV, Run
from .zoo import ZooConfig, read_zoo_config

DIRECTORY_KEY = "directory"  # the setting that separates runs whose paths differ above the method's name
HEADER_LINES = re.compile(rb"^(?:#.*|r,l,t.*)(?:\n|$)", re.MULTILINE)
MAX_CLOCK_ADJUSTMENT = 1.0  # seconds


@dataclass(frozen=True)
class MonitorFile:
    path: Path
    env: str | None  # VecMonitor records none
    start_time: float
    episodes: pd.DataFrame  # r, l, t, with t as an absolute time that never decreases

    @property
    def end_time(self) -> float:
        return self.episodes["t"].iloc[-1]


def accumulate_sessions(times: np.ndarray) -> np.ndarray:
    """Times since the first start. `t` restarts from 0 whenever Monitor(override_existing=False) appends."""
    previous = np.concatenate([[0], times[:-1]])
    is_restart = (times < previous - MAX_CLOCK_ADJUSTMENT) | (times < previous / 2)
    return np.maximum.accumulate(times + np.cumsum(previous * is_restart))


def read_monitor_file(path: Path) -> MonitorFile:
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    start_time, env, columns = 0.0, None, b"r,l,t"
    # With override_existing=False, Monitor writes no header, even to a new file.
    if content.strip() and not re.match(rb"-?\d", content):
        header_line, _, content = content.partition(b"\n")
        columns, _, content = content.lstrip().partition(b"\n")
        try:
            header = json.loads(header_line.removeprefix(b"#"))
            start_time, env = float(header["t_start"]), header.get("env_id")
        except (ValueError, KeyError, TypeError):
            raise InputError(f'{path} does not start with a monitor\'s header, #{{"t_start": ...}}') from None
    else:
        columns += b",info" * (content.partition(b"\n")[0].count(b",") - 2)
    episodes = parse_log(columns + b"\n" + HEADER_LINES.sub(b"", content), path, ["r", "l", "t"])[["r", "l", "t"]]
    if episodes[["l", "t"]].isna().any(axis=None):
        raise InputError(f"{path} has a row without a length (l) or a time (t)")
    episodes["t"] = start_time + accumulate_sessions(episodes["t"].to_numpy())
    return MonitorFile(path, None if env in (None, "None") else str(env), start_time, episodes)


def group_concurrent_files(files: list[MonitorFile]) -> list[list[MonitorFile]]:
    """Group the files whose time ranges overlap."""
    groups: list[list[MonitorFile]] = []
    for file in sorted(files, key=lambda file: file.start_time):
        if groups and any(file.start_time < other.end_time for other in groups[-1]):
            groups[-1].append(file)
        else:
            groups.append([file])
    return groups


def find_group_stems(groups: list[list[MonitorFile]]) -> list[str]:
    """A distinct name for each group: what its files' names share, or else its first file's name."""
    stems = []
    for group in groups:
        tokens = [re.findall(r"\d+|\D", get_stem(file.path)) for file in group]
        shared_count = next((i for i, column in enumerate(zip(*tokens, strict=False)) if len(set(column)) > 1), None)
        stems.append("".join(min(tokens, key=len)[:shared_count]).strip(SEPARATORS))
    return stems if len(set(stems)) == len(stems) else [get_stem(group[0].path) for group in groups]


def name_run(directory: Path, stem: str, env: str, zoo: ZooConfig) -> RunName:
    """`stem` distinguishes the run from the others in its directory, and is empty if there are none."""
    name = parse_run_path(directory, env)
    if NAMED_SEED.search(stem) or (name.seed is None and re.search(r"^\d*$|[A-Za-z]", stem)):
        name = parse_run_path(directory / stem, env)
    elif re.search("[A-Za-z]", stem):  # as in seed3/ppo.monitor.csv
        name = RunName(os.path.join(name.parent, name.method), stem, name.seed)
    elif name.seed is None:  # a timestamp, for example
        name = replace(name, seed=stem)
    if zoo.algorithm and zoo.algorithm not in name.method.lower():
        name = RunName(os.path.join(name.parent, name.method), zoo.algorithm, name.seed)
    return replace(name, seed=zoo.seed or name.seed)


def read_monitors(paths: list[Path], notes: list[str]) -> Iterator[Run]:
    """The runs in the monitor files of one directory.

    Files are the parallel environments of one run if their times overlap, and their names differ only in numbers other
    than a named seed.
    """
    directory = paths[0].parent
    zoo = read_zoo_config(directory)
    default_env = zoo.env or [UNKNOWN_ENV, *ENV_ID.findall(str(directory.resolve()))][-1]
    candidates = defaultdict(list)
    for file in map(read_monitor_file, paths):
        stem = get_stem(file.path)
        if file.episodes.empty:
            notes.append(f"Skipped {file.path}: it has no finished episode.")
            continue
        env = file.env or [default_env, *ENV_ID.findall(stem)][-1]
        seed_prefix = stem[: match.end()] if (match := NAMED_SEED.search(stem)) else ""
        candidates[env, seed_prefix, re.sub(r"(?<![a-z])(td3|a2c|c51)|\d", r"\1", stem.lower())].append(file)

    groups_by_prefix: dict[tuple[str, str], list[list[MonitorFile]]] = defaultdict(list)
    for (env, seed_prefix, _), files in candidates.items():
        groups_by_prefix[env, seed_prefix] += group_concurrent_files(files)
    for (env, seed_prefix), groups in groups_by_prefix.items():
        stems = find_group_stems(groups) if len(groups) > 1 else [seed_prefix]
        for group, stem in zip(groups, stems, strict=True):
            # As in Stable-Baselines3's plots: episodes in the order they ended, and steps as the sum of their lengths.
            log = pd.concat([file.episodes for file in group]).sort_values("t", kind="stable")
            name = name_run(directory.resolve(), stem, env, zoo)
            run = Run(
                source=str(directory / stem),
                method=Method(name.method),
                env=env,
                seed=name.seed or stem or directory.resolve().name,
                episodes=pd.DataFrame({"step": log["l"].cumsum(), "return": log["r"], "length": log["l"]}),
                env_count=len(group),
                settings={**zoo.settings, DIRECTORY_KEY: name.parent},
            )
            if len(group) > 1:
                names = ", ".join(sorted(file.path.name for file in group))
                run.notes.append(f"Merged as parallel environments, as their times overlap: {names} in {directory}.")
            yield run
