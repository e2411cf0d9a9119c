"""What the commands print: one-line messages and plain tables."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


def printable(text: object) -> str:
    """On one line, and without control characters that a terminal would obey."""
    flat = " ".join(str(text).split())
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in flat)


def print_message(message: object, kind: str = "error") -> None:
    line = f"captum-faithful: {kind}: {printable(message)}"
    if "tqdm" in sys.modules:  # a progress bar may be showing
        sys.modules["tqdm"].tqdm.write(line, file=sys.stderr)
    else:
        print(line, file=sys.stderr)


@contextmanager
def one_line_warnings(about: object = None) -> Iterator[None]:
    prefix = "" if about is None else f"{about}: "
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing from font")
        warnings.showwarning = lambda message, *_, **__: print_message(
            f"{prefix}{message}", "warning"
        )
        yield


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [[printable(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
