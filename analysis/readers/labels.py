"""Parse the method labels that users type: in a CSV's method column, and after --baseline."""

import re
import unicodedata

from ..results.methods import Method, format_value, parse_value

NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
LABEL = re.compile(rf"([A-Za-z0-9_-]+) alpha=({NUMBER})( corrected)?(?: (.+))?")
SETTINGS = re.compile(r"\w+=\S+(?: \w+=\S+)*")


def normalize_text(text: str) -> str:
    """One form of whitespace and of accents, whatever a spreadsheet did to them."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def parse_label(label: str) -> Method:
    match = LABEL.fullmatch(label)
    if match is None:
        return Method(label)
    algorithm, alpha, correction, remainder = match[1], float(match[2]), bool(match[3]), match[4] or ""
    if not SETTINGS.fullmatch(remainder):
        return Method(algorithm, alpha, correction, suffix=remainder)
    settings = []
    for key, _, text in (pair.partition("=") for pair in remainder.split()):
        value = parse_value(text)
        settings.append((key, value if format_value(value) == text else text))
    return Method(algorithm, alpha, correction, tuple(settings))
