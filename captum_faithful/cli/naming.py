"""Names for output files that cannot collide, even where a file system ignores letter case."""

import re
import unicodedata
import zlib
from collections.abc import Iterable, Sequence
from itertools import chain, count

_LONGEST_BYTES = 100


def safe_name(text: str) -> str:
    """The text without what a file system forbids, and short enough to be added to."""
    cleaned = re.sub(r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]', "_", text).lstrip(".") or "_"
    if len(whole := cleaned.encode()) <= _LONGEST_BYTES:
        return cleaned
    return f"{whole[: _LONGEST_BYTES - 9].decode(errors='ignore')}-{zlib.crc32(whole):08x}"


def distinct_names(wishes: Sequence[str], others: Iterable[str] = ()) -> list[str]:
    """Each wish, or with -2, -3... after it if another has taken it."""
    taken = set(map(_folded, others))
    names = []
    for wish in map(safe_name, wishes):
        candidates = chain([wish], (f"{wish}-{number}" for number in count(2)))
        names.append(next(name for name in candidates if _folded(name) not in taken))
        taken.add(_folded(names[-1]))
    return names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
