"""The identity of a method, its label, and the method that it is compared with."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

MSE_ALPHA = 0.5
SCHEDULE_KEYS = ("alpha_schedule_steps", "final_alpha")

Value = str | float | bool | None


@dataclass(frozen=True)
class Method:
    """What the runs of one table cell share. A method from other code has a name as its `algorithm`, and no α."""

    algorithm: str
    alpha: float | None = None
    correction: bool = False
    settings: tuple[tuple[str, Value], ...] = ()  # only those that distinguish it from the report's other methods
    suffix: str = ""  # free text that follows α in the method column of a user's CSV

    @property
    def variant(self) -> str:
        """The part of the label that follows α."""
        parts = ["corrected" if self.correction else "", self.suffix, format_settings(self.settings)]
        return " ".join(filter(None, parts))

    @property
    def label(self) -> str:
        alpha = "" if self.alpha is None else f"alpha={format_value(self.alpha)}"
        return " ".join(filter(None, (self.algorithm, alpha, self.variant)))

    @property
    def has_schedule(self) -> bool:
        return "final_alpha" in dict(self.settings)

    @property
    def sort_key(self) -> tuple[Any, ...]:
        """By algorithm, variant and α, with numbers in numeric order. Methods without an α come last."""
        settings = [
            (key, (0, value) if isinstance(value, int | float) else (1, str(value))) for key, value in self.settings
        ]
        return self.alpha is None, self.algorithm, self.correction, self.suffix, settings, self.alpha or 0.0


def format_value(value: Any) -> str:
    """The canonical text of a setting's value: 1 and 1.0 give the same."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), sort_keys=True)


def parse_value(text: str) -> Value:
    """The number that `text` denotes, or else `text` itself."""
    try:
        value = json.loads(text, parse_constant=str)
    except ValueError:
        return text
    return value if type(value) in (int, float) else text


def format_settings(settings: Iterable[tuple[str, Value]]) -> str:
    """`key=value` pairs. A value with whitespace is quoted, so that different settings never give the same text."""
    texts = ((key, format_value(value)) for key, value in settings)
    return " ".join(
        f"{key}={text if text.split() == [text] else json.dumps(text, ensure_ascii=False)}" for key, text in texts
    )


def group_by_algorithm(methods: Iterable[Method]) -> dict[str, list[Method]]:
    """The methods that share a table or a figure. Methods without an α join every group, for reference."""
    groups: dict[str, list[Method]] = defaultdict(list)
    references: list[Method] = []
    for method in methods:
        (references if method.alpha is None else groups[method.algorithm]).append(method)
    return {algorithm: members + references for algorithm, members in groups.items()} or {"": references}


def find_default_baseline(method: Method, methods: Iterable[Method]) -> Method | None:
    """The same algorithm at a constant α = 0.5: the one with the same settings, or else the only one."""

    def is_mse(candidate: Method) -> bool:
        return candidate.alpha == MSE_ALPHA and not candidate.has_schedule

    def format_variant(candidate: Method) -> tuple[str, str]:
        return candidate.suffix, format_settings(item for item in candidate.settings if item[0] not in SCHEDULE_KEYS)

    if method.alpha is None or is_mse(method):
        return None
    candidates = [other for other in methods if other.algorithm == method.algorithm and is_mse(other)]
    candidates = [other for other in candidates if format_variant(other) == format_variant(method)] or candidates
    if len(set(map(format_variant, candidates))) != 1:
        return None
    # The correction is zero at α = 0.5, so a corrected method serves where there is no uncorrected one.
    return min(candidates, key=lambda candidate: candidate.correction)
