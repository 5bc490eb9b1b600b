"""Write tables as ASCII LaTeX that compiles without any package."""

import re
import unicodedata
from collections.abc import Sequence

from ..readers.labels import normalize_text
from .markup import Grid, format_code_point

GREEK_LETTERS = "αβγδεζηθικλμνξπρςστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
GREEK_COMMANDS = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho varsigma sigma tau upsilon "
    "varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
MATH_COMMANDS = dict(zip(GREEK_LETTERS, GREEK_COMMANDS.split(), strict=True)) | {
    "µ": "mu",
    "±": "pm",
    "×": "times",
    "·": "cdot",
    "≤": "leq",
    "≥": "geq",
    "→": "rightarrow",
    "∞": "infty",
}
LETTER_COMMANDS = {"ß": "ss", "æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L"}
REPLACEMENTS = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"$\\{command}$" for character, command in MATH_COMMANDS.items()},
    **{character: f"\\{command}{{}}" for character, command in LETTER_COMMANDS.items()},
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True)),  # Greek letters that look like Latin ones
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": "{`}",  # after ! or ?, it would form a ligature
    "[": "{[}",  # at the start of a row, these two would be read as arguments of the preceding line break
    "*": "{*}",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "§": r"$^\S$",
    "²": "$^2$",
    "−": "$-$",
    "–": r"\textendash{}",
    "—": r"\textemdash{}",
    "’": "'",
}
# By combining character.
ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


def translate_character(character: str) -> str | None:
    """None if LaTeX's default fonts lack the character."""
    if character in REPLACEMENTS:
        return REPLACEMENTS[character]
    if " " <= character <= "~":
        return character
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in ACCENTS:
        return f"\\{ACCENTS[marks[0]]}{{{letter}}}"
    return None


def escape_latex(text: str) -> str:
    escaped = (translate_character(c) or f"{{{format_code_point(c)}}}" for c in normalize_text(text))
    return re.sub("-(?=-)", "-{}", "".join(escaped))


def warn_about_code_points(tables: Sequence[tuple[Grid, str]]) -> list[str]:
    cells = dict.fromkeys(cell for grid, _ in tables for row in grid for cell in row)
    names = [cell for cell in cells if not all(map(translate_character, normalize_text(cell)))]
    return [f"table.tex has code points for the characters that LaTeX lacks in: {'; '.join(names)}."] if names else []


def format_table(grid: Grid, caption: str) -> str:
    header, *body = (" & ".join(map(escape_latex, row)) + r" \\" for row in grid)
    opening = [r"\begin{table}", r"\centering", rf"\caption{{{escape_latex(caption)}}}"]
    columns = rf"\begin{{tabular}}{{l{'r' * (len(grid[0]) - 1)}}}"
    return "\n".join(
        [*opening, columns, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}", r"\end{table}"]
    )


def format_tables(tables: Sequence[tuple[Grid, str]]) -> str:
    return "\n\n".join(format_table(grid, caption) for grid, caption in tables) + "\n"
