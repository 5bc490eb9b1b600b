"""Infer from a monitor file's path what its header does not record: the method, the seed and its purpose."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

SUFFIX = "monitor.csv"
SEPARATORS = "-_. "
ENV_ID = re.compile(r"[A-Z][A-Za-z0-9]*-v\d+")
NAMED_SEED = re.compile(r"(?<![a-z])(?:seed|run)[-_= ]?(\d+)", re.IGNORECASE)
NUMBERED = re.compile(r"(?:([A-Za-z0-9]+)[-_])?(\d+)")  # `3` or `PPO_3`, but not `ppo_batch_64`
UUID = re.compile(r"_([0-9a-f]{8})(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}$")
ZOO_RUN = re.compile(rf"{ENV_ID.pattern}_(\d+)")
ZOO_ALGORITHMS = {"a2c", "ars", "crossq", "ddpg", "dqn", "ppo", "ppo_lstm", "qrdqn", "sac", "td3", "tqc", "trpo"}
EVALUATION = "(?:eval|evaluation|evaluate|test|testing|val|valid|validation)s?"
LOG = "(?:env|log|monitor)s?"
EVALUATION_FILE = re.compile(rf"(?<![a-z]){EVALUATION}(?:{LOG})?(?![a-z])", re.IGNORECASE)
EVALUATION_DIRECTORY = re.compile(rf"(?:{LOG}[-_])?{EVALUATION}(?:[-_]?{LOG})*", re.IGNORECASE)
TRAINING_DIRECTORY = re.compile(rf"(?:{LOG}[-_])?(?:train|training|monitors?)(?:[-_]?{LOG})*", re.IGNORECASE)


@dataclass(frozen=True)
class RunName:
    parent: str  # the directories above the method's
    method: str
    seed: str | None


def is_monitor_file(path: Path) -> bool:
    # Monitor(env, "new/directory/") writes new/directory/.monitor.csv. Other hidden files are not logs.
    return path.name.endswith(SUFFIX) and (not path.name.startswith(".") or path.name == f".{SUFFIX}")


def get_stem(path: Path) -> str:
    return path.name.removesuffix(SUFFIX).strip(SEPARATORS)


def find_evaluation_files(monitors: Collection[Path]) -> set[Path]:
    """The files that are named as an evaluation's, and have a training log beside them or beside their directory."""
    scopes = {}
    for path in monitors:
        directory = path.parent.resolve()
        if EVALUATION_DIRECTORY.fullmatch(directory.name):
            scopes[path] = directory.parent
        elif EVALUATION_FILE.search(get_stem(path)):
            scopes[path] = directory
    training_directories = {path.parent.resolve() for path in monitors if path not in scopes}
    training_directories |= {directory.parent for directory in training_directories}
    return {path for path, scope in scopes.items() if scope in training_directories}


def remove_env(part: str, env: str) -> str:
    """A path component without the environment's id, of any version."""
    name = re.sub(r"-v\d+$", "", env.rpartition(":")[2])
    pattern = "|".join(map(re.escape, (name.replace("/", "-"), name.rpartition("/")[2])))
    return re.sub(rf"(?:{pattern})-v\d+|^(?:{pattern})$", "", part.replace(env, ""), flags=re.IGNORECASE)


def parse_run_path(path: Path, env: str) -> RunName:
    """Understands such absolute paths as `/ppo/Hopper-v4_3`, `/ppo/seed3/train` and `/ppo_Hopper-v4_seed3`."""
    *parts, last = path.parts
    while len(parts) > 1 and TRAINING_DIRECTORY.fullmatch(last):
        last = parts.pop()
    uuid = UUID.search(last)
    last = UUID.sub("", last)
    if path.parent.name in ZOO_ALGORITHMS and (match := ZOO_RUN.fullmatch(last)):
        last = match[1]
    parts = [name for part in (*parts, last) if (name := remove_env(part, env).strip(SEPARATORS))]

    seed = None
    if not NAMED_SEED.search(parts[-1]) and (match := NUMBERED.fullmatch(parts[-1])):
        # Under RL Zoo's --uuid, concurrent runs share their number.
        parts[-1], seed = match[1] or "", f"{match[2]}_{uuid[1]}" if uuid else match[2]
    else:
        for index in range(len(parts))[:-4:-1]:  # the last three, as in `seed3/ppo/logs`
            if match := NAMED_SEED.search(parts[index]):
                parts[index], seed = NAMED_SEED.sub("", parts[index]).strip(SEPARATORS), match[1]
                break
    *parents, method = filter(None, parts)
    return RunName(os.path.relpath(Path(*parents)), method, seed)
