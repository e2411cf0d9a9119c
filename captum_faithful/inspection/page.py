"""This module writes an inspection's page, and its table of findings."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ..evaluation.results import Results
from ..reporting.exports import write_csv
from ..reporting.pictures import at_page_size, heat_map, jpeg_url, map_picture, overlaid
from ..reporting.report import write_page
from .findings import Finding
from .material import FEWEST_OF_A_CLASS, Seen, by_class

_NUMBERS = (
    "images_affected",
    "images_checked",
    "removal",
    "removal_error",
    "pasting",
    "pasting_error",
)
_MOST_CLASSES = 100
_EXAMPLES = 2


class Survey(NamedTuple):
    """A survey holds all that the page shows, apart from the findings."""

    results: Results
    method: str
    seen: Sequence[Seen]
    explained: Sequence[Seen]
    confusions: Sequence[tuple[int, Seen, str, Sequence[Seen]]]  # count, example, method, mapped
    n_tested: Mapping[int, int]  # suspects, for the classes that had enough images


def write_inspection(survey: Survey, findings: Sequence[Finding]) -> Path:
    """Write findings.csv and inspection.html, and return the path of the page."""
    results = survey.results
    folder = survey.results.path.parent
    rows = (
        [f.class_name, f.kind, *(f.box or [""] * 4), *(getattr(f, name) for name in _NUMBERS)]
        for f in findings
    )
    write_csv(folder / "findings.csv", ("class", "kind", "x0", "y0", "x1", "y1", *_NUMBERS), rows)
    names = results.settings["class_names"]
    groups = by_class(survey.seen)
    mapped = by_class(survey.explained)
    named = {finding.class_name for finding in findings}
    order = sorted(
        groups, key=lambda c: (names[c] not in named, _accuracy(groups[c]) or 0, -len(groups[c]))
    )
    page = folder / "inspection.html"
    write_page(
        page,
        "inspection/inspection.html.jinja",
        settings=results.settings,
        survey=survey,
        accuracy=_accuracy(survey.seen),
        findings=[(finding, [*map(_outline_and_crop, finding._examples)]) for finding in findings],
        fewest=FEWEST_OF_A_CLASS,
        n_classes=len(groups),
        classes=[
            _summary(survey, names[c], groups[c], mapped.get(c, [])) for c in order[:_MOST_CLASSES]
        ],
        confusions=[
            (
                count,
                names[one.label],
                names[one.predicted],
                [map_picture(results, method, i.place) for i in own],
            )
            for count, one, method, own in survey.confusions
        ],
    )
    return page


def _accuracy(images: Sequence[Seen]) -> float | None:
    right = [not image.is_mistake for image in images if image.label >= 0]
    return sum(right) / len(right) if right else None


def _summary(
    survey: Survey, name: str, images: Sequence[Seen], mapped: Sequence[Seen]
) -> dict[str, Any]:
    """Return what the page shows of one class.

    A mistake's map is of another class, so it stays out of the mean map.
    """
    results = survey.results
    method = survey.method
    right = [i for i in mapped if not i.is_mistake]
    examples = [("mistake", i) for i in mapped if i.is_mistake][:_EXAMPLES]
    mean_map = None
    if right:
        heats = np.stack([heat_map(results, method, image.item.name) for image in right])
        mean = heats.mean(0)
        ranked = [right[i] for i in np.square(heats - mean).sum((1, 2)).argsort(kind="stable")]
        examples += [("typical", image) for image in ranked[:_EXAMPLES]]
        examples += [("unusual", image) for image in ranked[_EXAMPLES:][-_EXAMPLES:]]
        grey = at_page_size(Image.new("RGB", mean.shape[::-1], "gray"))
        mean_map = jpeg_url(overlaid(grey, mean / (mean.max() or 1))) if len(right) > 1 else None
    return {
        "name": name,
        "n_images": len(images),
        "accuracy": _accuracy(images),
        "mean_map": mean_map,
        "n_maps": len(right),
        "examples": [
            (title, map_picture(results, method, image.place)) for title, image in examples
        ],
    }


def _outline_and_crop(example: Tensor) -> tuple[str, str]:
    """Return data URLs of the photo with the suspect outlined, and of the suspect alone."""
    photo = at_page_size(to_pil_image(example[:-1].clamp(0, 1)).convert("RGB"))
    mask = to_pil_image(example[-1:]).resize(photo.size, Image.Resampling.NEAREST)
    alone = Image.composite(photo, Image.new("RGB", photo.size, "lightgray"), mask)
    crop = ImageOps.pad(alone.crop(mask.getbbox()), photo.size, color="lightgray")
    inside = np.array(mask) > 0
    photo.paste(
        "cyan", mask=Image.fromarray(ndimage.binary_dilation(inside, iterations=2) & ~inside)
    )
    return jpeg_url(photo), jpeg_url(crop)
