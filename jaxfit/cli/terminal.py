"""What the command tells the terminal and the shell."""

import enum
import re
import sys
import unicodedata
from collections.abc import Sequence

# The library's messages name its keywords; here they are options.
_KEYWORDS = {
    "or leave the point out with where=": "or remove its row",
    "out with where=": "out",
    "fixed=": "--fixed",
    "shared=": "--shared",
    "starts=20": "--starts 20",
    "starts=": "--starts",
    "axis=": "--axis ",
    "max_steps": "--max-steps",
    "See the result's status and message.": "See the status of each.",
    "absolute_sigma=True": "--absolute-sigma",
    "loss='": "--loss '",
    "method='": "--method '",
    "pass sigma=": "pass --predict-sigma",
}


class Exit(enum.IntEnum):
    SUCCESS = 0
    INTERNAL_ERROR = 1
    BAD_INPUT = 2
    FAILED_FITS = 3
    INTERRUPTED = 130
    CLOSED_PIPE = 141


def tell(kind: str, message: object) -> None:
    """One line on standard error."""
    print(f"jaxfit: {kind}: {printable(as_options(str(message).strip()))}", file=sys.stderr)


def as_options(text: str) -> str:
    for keyword, option in _KEYWORDS.items():
        text = text.replace(keyword, option)
    return text


def printable(text: str) -> str:
    """Control characters from a file are shown, and not obeyed."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def aligned(rows: Sequence[Sequence[object]], labels: int = 1) -> str:
    """A table whose first `labels` columns are set left, and the others right."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        padded = [c + gaps[i] if i < labels else gaps[i] + c for i, c in enumerate(row)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def _cell(value: object) -> str:
    return f"{value:#.7g}".rstrip(".") if isinstance(value, float) else printable(str(value))


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)
