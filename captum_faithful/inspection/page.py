"""This module gathers what an inspection's page shows, and writes the page."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..evaluation.results import date_of_last_run
from ..reporting.page import write_page
from ..reporting.pictures import heat_url, stored_photo_url
from ..reporting.wording import dataset_name
from .evidence import Group
from .files import Survey
from .findings import Outcome
from .selection import Seen, by_class

# These limits keep the page small enough for a phone. The other files leave nothing out.
_MOST_CLASSES = 100
_MOST_MISTAKES_PICTURED = 1500
_N_CONFUSIONS = 10
_N_EXAMPLES = 6


class Shown(NamedTuple):
    """This is one image as the page shows it.

    Attributes:
        image: The image, with its classes.
        confidence: The model's confidence in its prediction.
        photo_url: Its picture, or None if it is only listed.
        heat_url: Its map, or None if it has none.
    """

    image: Seen
    confidence: float
    photo_url: str | None
    heat_url: str | None


class ShownFinding(NamedTuple):
    """This is a finding, with a few of the images that hold it and the count of such mistakes."""

    outcome: Outcome
    holders: Sequence[Shown]
    n_mistakes: int


class ShownClass(NamedTuple):
    """This is a class, with its groups of evidence and a few of its maps."""

    name: str
    n_images: int
    n_mistakes: int
    groups: Sequence[Group]
    examples: Sequence[Shown]


def write_inspection(survey: Survey) -> Path:
    """Write inspection.html beside the results, and return its path."""
    results = survey.results
    mistakes = [image for image in survey.seen if image.is_mistake]
    confusions = Counter((image.label, image.predicted) for image in mistakes)
    finding_numbers = defaultdict(list)
    for number, finding in enumerate(survey.findings, start=1):
        for file in finding.files:
            finding_numbers[file].append(number)

    page = results.path.parent / "inspection.html"
    write_page(
        page,
        "inspection/inspection.html.jinja",
        survey=survey,
        settings=results.settings,
        names=survey.class_names,
        dataset_name=dataset_name(results.settings),
        date=date_of_last_run(results),
        n_labelled=sum(image.label >= 0 for image in survey.seen),
        findings=[_shown_finding(survey, finding) for finding in survey.findings],
        finding_numbers=finding_numbers,
        classes=_shown_classes(survey),
        mistakes=_shown_mistakes(survey, mistakes),
        confusions=confusions.most_common(_N_CONFUSIONS),
    )
    return page


def _shown(survey: Survey, image: Seen, has_picture: bool = True) -> Shown:
    results = survey.results
    method = survey.map_of.get(image.place)
    return Shown(
        image,
        float(results.confidences[image.place]),
        stored_photo_url(results, image.place) if has_picture else None,
        heat_url(results, method, image.place) if has_picture and method else None,
    )


def _shown_finding(survey: Survey, finding: Outcome) -> ShownFinding:
    files = set(finding.files)
    holders = [image for image in survey.seen if image.item.name in files]
    # These are shown without their maps, which would hide the cue.
    shown = [_shown(survey, image)._replace(heat_url=None) for image in holders[:_N_EXAMPLES]]
    return ShownFinding(finding, shown, sum(image.is_mistake for image in holders))


def _shown_classes(survey: Survey) -> list[ShownClass]:
    """Return the classes that have a finding, and then the least accurate ones."""
    images_by_class = by_class(survey.seen)
    with_finding = {finding.class_name for finding in survey.findings}

    def rank(index: int) -> tuple[bool, float]:
        own = images_by_class.get(index, [])
        share_right = sum(not image.is_mistake for image in own) / max(len(own), 1)
        return survey.class_names[index] not in with_finding, share_right

    classes = []
    for index in sorted(survey.tested.evidence, key=rank)[:_MOST_CLASSES]:
        own = images_by_class.get(index, [])
        mapped = [image for image in own if not image.is_mistake and image.place in survey.map_of]
        classes.append(
            ShownClass(
                survey.class_names[index],
                n_images=len(own),
                n_mistakes=sum(image.is_mistake for image in own),
                groups=survey.tested.evidence[index],
                examples=[_shown(survey, image) for image in mapped[:_N_EXAMPLES]],
            )
        )
    return classes


def _shown_mistakes(survey: Survey, mistakes: Sequence[Seen]) -> list[Shown]:
    """Return every mistake: first those that have a map, and then the most confident."""

    def rank(image: Seen) -> tuple[bool, float]:
        return image.place not in survey.map_of, -survey.results.confidences[image.place]

    return [
        _shown(survey, image, has_picture=number < _MOST_MISTAKES_PICTURED)
        for number, image in enumerate(sorted(mistakes, key=rank))
    ]
