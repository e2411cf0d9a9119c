"""Names for output files that cannot collide, even where a file system ignores letter case."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import chain, count

_LONGEST_BYTES = 100


def safe_name(text: str) -> str:
    """The text without what a file system forbids, and short enough to be added to."""
    cleaned = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", text).lstrip(".") or "_"
    return cleaned.encode(errors="replace")[:_LONGEST_BYTES].decode(errors="ignore")


def distinct_names(wishes: Sequence[str]) -> list[str]:
    """Each wish, or with -2, -3... after it if another has taken it."""
    taken: set[str] = set()
    names = []
    for wish in map(safe_name, wishes):
        candidates = chain([wish], (f"{wish}-{number}" for number in count(2)))
        names.append(next(name for name in candidates if _folded(name) not in taken))
        taken.add(_folded(names[-1]))
    return names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
