"""The scores of the birds that are done, kept until a command has ended."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from captum_common.files import write_atomically
from captum_common.identity import checksum_of

from .layout import Bird
from .protocols import ImageScores


def remembered(
    folder: Path | None, score: Callable[[Bird], ImageScores], bird: Bird
) -> ImageScores:
    if folder is None:
        return score(bird)
    file = folder / f"{bird.label}-{bird.image.stem}-{checksum_of(bird.image)}.json"
    with suppress(OSError, TypeError, ValueError):
        values = json.loads(file.read_bytes())
        return ImageScores._make(np.array(v) if isinstance(v, list) else v for v in values)
    scores = score(bird)
    write_atomically(file, json.dumps([np.asarray(value).tolist() for value in scores]).encode())
    return scores
