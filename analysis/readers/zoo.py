"""Read the args.yml and config.yml that RL Zoo saves in a subdirectory of each run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from .. import InputError

# The command-line arguments that change what is learned. `--hyperparams` is already merged into config.yml.
TRAINING_ARGUMENTS = ("env_kwargs", "trained_agent")


@dataclass(frozen=True)
class ZooConfig:
    algorithm: str | None
    env: str | None
    seed: str | None
    settings: dict[str, Any]


class InertLoader(yaml.SafeLoader):
    """Loads Python tags as plain data, and imports and calls nothing."""


def construct_python_tag(loader: yaml.SafeLoader, suffix: str, node: Any) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return node.value or suffix.rpartition(":")[2]  # as in !!python/name:torch.nn.ReLU ''
    if isinstance(node, yaml.MappingNode):
        return {suffix: loader.construct_mapping(node, deep=True)}
    items = loader.construct_sequence(node, deep=True)
    if suffix == "object/apply:collections.OrderedDict":
        return dict(*items)
    return items if suffix == "tuple" else {suffix: items}


InertLoader.add_multi_constructor("tag:yaml.org,2002:python/", construct_python_tag)


def read_yaml(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        content = yaml.load(path.read_bytes(), InertLoader) or {}
        return dict(json.loads(json.dumps(content, default=str)))  # JSON's types, as in every other source
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise InputError(f"cannot read {path} as a YAML mapping: {error}") from None


def read_zoo_config(directory: Path) -> ZooConfig:
    """Every field is empty if the directory has neither file."""
    args_path, config_path = (min(directory.glob(f"*/{name}"), default=None) for name in ("args.yml", "config.yml"))
    args, settings = read_yaml(args_path), read_yaml(config_path)
    settings.pop("seed", None)
    settings |= {key: args[key] for key in TRAINING_ARGUMENTS if args.get(key)}
    if isinstance(args.get("n_timesteps"), int) and args["n_timesteps"] > 0:  # it overrides config.yml's
        settings["n_timesteps"] = args["n_timesteps"]
    seed = str(args.get("seed"))  # -1 requests a random one
    return ZooConfig(args.get("algo"), args.get("env"), seed if seed.isdecimal() else None, settings)
