"""The commands print their messages, warnings and tables through this module.

Names of files and classes come from outside, so they are escaped before they reach the terminal.
"""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


def printable(value: object) -> str:
    """Return the value as one line, with no control characters that a terminal would obey."""
    line = " ".join(str(value).split())
    return "".join(_escaped(character) for character in line)


def print_message(message: object, kind: str = "error") -> None:
    """Print one line to stderr, such as "captum-faithful: error: There is no folder x."."""
    line = f"captum-faithful: {kind}: {printable(message)}"
    # Once tqdm is imported, a progress bar may be showing, and a plain print would garble it.
    if "tqdm" in sys.modules:
        sys.modules["tqdm"].tqdm.write(line, file=sys.stderr)
    else:
        print(line, file=sys.stderr)


@contextmanager
def one_line_warnings(about: str | None = None) -> Iterator[None]:
    """Show each warning in the block as one line, which starts with `about` if that is given."""
    prefix = "" if about is None else f"{about}: "

    def show_warning(message: Warning | str, *_args: object, **_kwargs: object) -> None:
        print_message(f"{prefix}{message}", "warning")

    with warnings.catch_warnings():
        # Matplotlib warns of every character in a file's or a class's name that its font lacks.
        warnings.filterwarnings("ignore", message="Glyph .* missing from font")
        warnings.showwarning = show_warning
        yield


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print the rows under the header, in columns that are aligned to the left."""
    lines = [[printable(cell) for cell in row] for row in [header, *rows]]
    columns = zip(*lines, strict=True)
    widths = [max(len(cell) for cell in column) for column in columns]
    for line in lines:
        padded = [cell.ljust(width) for cell, width in zip(line, widths, strict=True)]
        print("  ".join(padded).rstrip())


def _escaped(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()
