"""These jobs are the tests of an inspection. Each runs on one of an evaluation's workers.

A job returns plain JSON, which the results file keeps under the job's key. So a stopped inspection
goes on where it was, and a job is done again only if something that it uses has changed.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from PIL import ImageOps
from torch import Tensor

from ..evaluation.worker import Worker
from ..reporting.pictures import jpeg_url
from . import suspects
from .cues import Cue, UsersFunction
from .evidence import groups_of_evidence
from .findings import Example, Outcome
from .pixels import to_photo
from .records import group_as_json, outcome_as_json
from .relief import distinct
from .selection import FEWEST_IMAGES, Seen
from .studio import Photo, Studio
from .trials import Answers, Trial

# Raise this whenever a change makes the jobs give other results, so that stored ones are not used.
_REVISION = 1
FEWEST_RECIPIENTS = 4
_MOST_COMPARISONS = 64
_N_EXAMPLES = 3
_EXAMPLE_PIXELS = 192

_studios: WeakKeyDictionary[Worker, Studio] = WeakKeyDictionary()


class Job(ABC):
    """A job is one piece of the tests."""

    @abstractmethod
    def images(self) -> Sequence[Seen]:
        """Return the images that it reads."""

    @abstractmethod
    def settings(self) -> Any:
        """Return, as JSON, whatever else its result depends on. None means that it is not kept."""

    @abstractmethod
    def run(self, studio: Studio) -> Any:
        """Return its result, as JSON."""

    def key(self, checksums: Mapping[str, int]) -> str | None:
        """Return the text under which its result is kept, or None if it must run every time."""
        settings = self.settings()
        if settings is None:
            return None
        images = [(each.item.name, checksums[each.item.name], each.label) for each in self.images()]
        text = json.dumps([_REVISION, type(self).__name__, settings, images])
        return hashlib.sha256(text.encode()).hexdigest()


@dataclass(frozen=True)
class Numbered:
    """This runs a job on a worker, and returns the job's number with its result."""

    number: int
    job: Job

    def __call__(self, worker: Worker) -> tuple[int, Any]:
        if worker not in _studios:
            _studios[worker] = Studio(worker.setup)
        with torch.no_grad():
            return self.number, self.job.run(_studios[worker])


@dataclass(frozen=True)
class ClassJob(Job):
    """This groups a class's evidence, raises its suspects, and tests them.

    Attributes:
        class_index: The class.
        members: The images in which its shortcuts are sought.
        recipients: Images of other classes.
        mapped: The images that have a map of the class, each with a small copy of that map.
    """

    class_index: int
    members: Sequence[Seen]
    recipients: Sequence[Seen]
    mapped: Sequence[tuple[Seen, Tensor]]

    def images(self) -> Sequence[Seen]:
        return [*self.members, *self.recipients, *(image for image, _ in self.mapped)]

    def settings(self) -> Any:
        return [self.class_index, [heat.tolist() for _, heat in self.mapped]]

    def run(self, studio: Studio) -> Any:
        members = _distinct(studio, self.members)
        unlike = [image for image in self.recipients if image.predicted != self.class_index]
        others = _distinct(studio, unlike[:_MOST_COMPARISONS])
        result: dict[str, Any] = {
            "untested": self._why_untested(len(members), len(others)),
            "outcomes": [],
            "evidence": [],
            "grouped_by": None,
        }
        if len(self.recipients) < FEWEST_RECIPIENTS:
            return result

        member_photos = _photos(studio, members)
        trial = Trial(studio, _photos(studio, self.recipients), member_photos)
        mapped = [(studio.photo(image.item), heat) for image, heat in self.mapped]
        groups, result["grouped_by"] = groups_of_evidence(studio, trial, mapped, self.class_index)
        result["evidence"] = [group_as_json(group) for group in groups]
        if result["untested"]:
            return result

        other_photos = _photos(studio, others)
        raised = [
            *suspects.marks(member_photos, other_photos),
            *suspects.properties(member_photos, other_photos, [image.group for image in others]),
            *suspects.surroundings(mapped),
        ]
        for cue, kind, box in raised:
            answers = trial.answers_for(cue, self.class_index)
            effect = answers.effect_on(self.class_index)
            holders = [photo for photo in member_photos if cue.is_in(photo, is_of_class=True)]
            removal = trial.removal(cue, holders, self.class_index) if effect.is_confirmed else None
            outcome = Outcome(
                studio.setup.model.class_names[self.class_index],
                kind,
                "found",
                cue,
                effect,
                box=None if box is None else (holders or member_photos)[0].in_the_file(box),
                removal=removal,
                examples=_examples(trial, cue, answers, self.class_index),
            )
            result["outcomes"].append(outcome_as_json(outcome))
        return result

    def _why_untested(self, n_members: int, n_others: int) -> str | None:
        need = f"The search needs {FEWEST_IMAGES}."
        if len(self.members) < FEWEST_IMAGES:
            return f"It has too few images: {len(self.members)}. {need}"
        if n_members < FEWEST_IMAGES:
            return f"Its images are near-duplicates, and only {n_members} are distinct. {need}"
        if len(self.recipients) < FEWEST_IMAGES:
            return f"The other classes have too few images: {len(self.recipients)}. {need}"
        if n_others < FEWEST_IMAGES:
            return (
                f"Of the other classes' images, only {n_others} are distinct and not already taken "
                f"for this class. {need}"
            )
        return None


@dataclass(frozen=True)
class CueJob(Job):
    """This tests a cue that is given: a user's suspect, or one from an earlier inspection.

    Attributes:
        cue: The cue.
        class_index: The class that it is tested for. None means whichever it favours most.
        members: Some images of that class.
        recipients: The images that the cue is put into.
    """

    cue: Cue
    class_index: int | None
    members: Sequence[Seen]
    recipients: Sequence[Seen]

    def images(self) -> Sequence[Seen]:
        return [*self.members, *self.recipients]

    def settings(self) -> Any:
        # The code of a user's function may have changed.
        if isinstance(self.cue, UsersFunction):
            return None
        return [self.class_index, self.cue.description()]

    def run(self, studio: Studio) -> Any:
        trial = Trial(studio, _photos(studio, self.recipients), _photos(studio, self.members))
        answers = trial.answers(self.cue, trial.numbers)
        index = answers.most_favoured_class() if self.class_index is None else self.class_index
        is_other = torch.tensor([image.group != index for image in self.recipients])
        if is_other.sum() < FEWEST_RECIPIENTS:
            is_other.fill_(True)
        return {
            "class_index": index,
            "effect": answers.effect_on(index, is_other)._asdict(),
            "examples": _examples(trial, self.cue, answers, index),
        }


@dataclass(frozen=True)
class SearchJob(Job):
    """This tells, for each of some cues with their classes, which of some images hold it."""

    cues: Sequence[tuple[Cue, int]]
    searched: Sequence[Seen]

    def images(self) -> Sequence[Seen]:
        return self.searched

    def settings(self) -> Any:
        return [(cue.description(), class_index) for cue, class_index in self.cues]

    def run(self, studio: Studio) -> Any:
        files: list[list[str]] = [[] for _ in self.cues]
        for image in self.searched:
            photo = studio.photo(image.item)
            for holders, (cue, class_index) in zip(files, self.cues, strict=True):
                if cue.is_in(photo, is_of_class=image.group == class_index):
                    holders.append(image.item.name)
        return files


def _photos(studio: Studio, images: Sequence[Seen]) -> list[Photo]:
    return [studio.photo(image.item) for image in images]


def _distinct(studio: Studio, images: Sequence[Seen]) -> list[Seen]:
    if not images:
        return []
    details = torch.stack([photo.detail for photo in _photos(studio, images)])
    return [images[number] for number in distinct(details)]


def _examples(trial: Trial, cue: Cue, answers: Answers, class_index: int) -> list[Example]:
    """Return a few images without the cue and with it. Those that it turns come first."""
    is_turned = (answers.with_cue.argmax(1) == class_index).tolist()
    numbers = (answers.clean.argmax(1) != class_index).nonzero().flatten().tolist()
    rises = (answers.with_cue - answers.clean)[:, class_index].tolist()
    numbers.sort(key=lambda number: (is_turned[number], rises[number]), reverse=True)
    examples = []
    for number in numbers[:_N_EXAMPLES]:
        photo = trial.recipients[number]
        urls = (_url(photo.pixels), _url(trial.applied(cue, number)))
        examples.append(Example(photo.item.name, *urls, is_turned[number]))
    return examples


def _url(pixels: Tensor) -> str:
    return jpeg_url(ImageOps.contain(to_photo(pixels), (_EXAMPLE_PIXELS, _EXAMPLE_PIXELS)))
