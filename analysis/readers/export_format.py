"""The columns that `export` adds to a CSV of curves, in both directions."""

import json
import re
from dataclasses import replace

from .. import InputError
from ..results.methods import Method
from .run import Run

COUNT_COLUMN = "episode_count"  # of a row that is a mean; empty for a single episode
KIND_COLUMN = "kind"  # EVALUATION, or empty for training
METADATA_COLUMN = "run_metadata"  # JSON, on the first row of each run
EVALUATION = "evaluation"
FORMAT = 2
FIELD_TYPES = {
    "finished": bool,
    "total_timesteps": int,
    "length_range": list,
    "unlogged_steps": int,
    "rollout_size": int,
    "env_count": int,
    "settings": dict,
    "versions": dict,
    "notes": list,
    "averaged_until": int,
    "omitted_until": int,
}
# Text that a spreadsheet would run as a formula, behind any number of apostrophes, so that escaping is reversible.
FORMULA = re.compile(r"'*[=+\-@\t\r]")


def escape_formula(text: str) -> str:
    return f"'{text}" if FORMULA.match(text) else text


def unescape_formula(text: str) -> str:
    return text.removeprefix("'") if FORMULA.match(text) else text


def encode_metadata(run: Run, label: str) -> str:
    """`run.method` is the reader's, without the settings that `label` has gained from the other exported runs."""
    method = run.method
    metadata = {
        "format": FORMAT,
        "label": label,
        "method": [method.algorithm, method.alpha, method.correction, method.settings, method.suffix],
        **{name: value for name in FIELD_TYPES if (value := getattr(run, name)) not in (None, [], {})},
    }
    return json.dumps(metadata, ensure_ascii=False, separators=(",", ":"))


def apply_metadata(run: Run, label: str, text: str) -> Run:
    """Restore what `encode_metadata` recorded. If the user has edited the method column, `label` names the method."""
    try:
        metadata = json.loads(text)
        if metadata["format"] != FORMAT:
            raise ValueError(f"it has format {metadata['format']}, and this version reads format {FORMAT}")
        fields = {name: convert(metadata[name]) for name, convert in FIELD_TYPES.items() if name in metadata}
        if "length_range" in fields:
            shortest, longest = map(int, fields["length_range"])
            fields["length_range"] = shortest, longest
        if metadata["label"] == label:
            algorithm, alpha, correction, settings, suffix = metadata["method"]
            fields["method"] = Method(algorithm, alpha, correction, tuple(map(tuple, settings)), suffix)
    except (ValueError, KeyError, TypeError) as error:
        where = f"{label} on {run.env}, seed {run.seed}"
        raise InputError(f"{run.source}: invalid {METADATA_COLUMN} of {where}: {error!r}") from None
    return replace(run, **fields)
