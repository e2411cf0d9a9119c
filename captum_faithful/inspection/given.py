"""This module reads the cues that the user gives: suspects, and those of an earlier inspection."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

from PIL import Image, ImageOps

from captum_common.seeding import seeded_globally

from ..evaluation.planning import EvaluationPlan
from ..images import read_image
from .cues import Cue, Edit, UsersFunction, UsersPicture
from .files import FORMAT, JSON_NAME, VERSION
from .findings import Outcome
from .records import outcome_from
from .studio import Studio

GivenSuspect = str | os.PathLike[str] | Image.Image | Edit

_MOST_COVERED = 0.6
_N_TRIED = 3


def read_suspects(suspects: GivenSuspect | Sequence[GivenSuspect]) -> list[Cue]:
    """Return the cue of each suspect. Named code is imported now, to find mistakes early."""
    listed = suspects if isinstance(suspects, list | tuple) else [suspects]
    return [_cue_of(suspect, number) for number, suspect in enumerate(listed, start=1)]


def _cue_of(suspect: object, number: int) -> Cue:
    if isinstance(suspect, Image.Image):
        return _picture(f"picture {number}", suspect)
    if isinstance(suspect, str) and suspect.startswith("python:"):
        cue = UsersFunction(suspect)
        cue.load()
        return cue
    if isinstance(suspect, str | os.PathLike):
        if not Path(suspect).is_file():
            raise FileNotFoundError(
                f"There is no picture {suspect}. To name a function, write python:MODULE:FUNCTION."
            )
        # This refuses what cannot be read, or is too large. It drops the transparency, though.
        read_image(suspect)
        with Image.open(suspect) as picture:
            return _picture(Path(suspect).name, ImageOps.exif_transpose(picture))
    if callable(suspect):
        name = getattr(suspect, "__qualname__", type(suspect).__name__)
        return UsersFunction(f"python:{suspect.__module__}:{name}", suspect)
    raise TypeError(
        "A suspect is a picture, its file, or a function from a PIL image to one, not "
        f"{type(suspect).__name__}."
    )


def _picture(name: str, picture: Image.Image) -> UsersPicture:
    picture = picture.convert("RGBA")
    if picture.getchannel("A").getbbox() is None:
        raise ValueError(f"The suspect {name} is wholly transparent, so it would change nothing.")
    return UsersPicture(name, picture)


def try_out(suspects: Sequence[Cue], plan: EvaluationPlan) -> None:
    """Apply the suspects to a few images, so that a bad one is refused before the long work."""
    if not suspects:
        return
    studio = Studio(plan.setup)
    photos = []
    for item in plan.items[:_N_TRIED]:
        with suppress(OSError, ValueError):  # The error is recorded with the image's prediction.
            studio.photo(item).original()
            photos.append(studio.photo(item))
    for suspect, photo in product(suspects, photos):
        with seeded_globally(plan.setup.seed):
            photo.edited(suspect.transform)
    for suspect in suspects:
        if isinstance(suspect, UsersPicture) and photos:
            share = min(map(suspect.covered_share, photos))
            if share > _MOST_COVERED:
                raise ValueError(
                    f"The suspect {suspect.name} would hide {share:.0%} of an image, so the model "
                    "would see little else. Cut out only the thing that you suspect, at the size "
                    "that it has in your files, or make the rest of the picture transparent."
                )


def read_earlier(folder: Path, suspects: Sequence[Cue]) -> list[Outcome]:
    """Return an earlier inspection's findings, suspects and retests, each once.

    One of `suspects` that has the name of an earlier function takes its place.
    """
    path = folder if folder.is_file() else folder / JSON_NAME
    if not path.is_file():
        raise ValueError(
            f"There is no {JSON_NAME} in {folder}. Give --retest the --out of an inspection. If an "
            "earlier release made that, run its command again first."
        )
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT or content["version"] > VERSION:
            raise ValueError("it is of another program, or of a later release")
        entries = [entry for entry in content["findings"] if entry["origin"] == "found"]
        entries += [*content["suspects"], *content["retests"]]
        outcomes = [outcome_from(entry) for entry in entries]
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as an inspection ({error!r}).") from error
    if not outcomes:
        raise ValueError(f"{path} has no finding and no suspect to retest. Leave --retest out.")
    return [_with_its_function(outcome, suspects) for outcome in outcomes]


def _with_its_function(outcome: Outcome, suspects: Sequence[Cue]) -> Outcome:
    if not isinstance(outcome.cue, UsersFunction):
        return outcome
    if outcome.cue in suspects:
        return replace(outcome, cue=suspects[suspects.index(outcome.cue)])
    try:
        outcome.cue.load()
    except (ImportError, ValueError) as error:
        raise ValueError(
            f"The earlier suspect {outcome.cue.name} cannot be imported ({error}). Run this in the "
            "folder of its module, or pass the function as a suspect again."
        ) from error
    return outcome
