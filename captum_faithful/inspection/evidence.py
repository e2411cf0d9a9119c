"""This module works out what a class is recognised by, whether that is its object or not.

No rule can tell every shortcut from the object, but a person can at a glance. So crops are cut from
where the maps are bright, and grouped by what the model makes of them. Each group is then measured
by removing it, and by pasting it into other classes' images. That follows CRAFT (Fel et al., CVPR
2023) and Spurious ImageNet (Neuhaus et al., ICCV 2023).
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from typing import NamedTuple

import numpy as np
import timm
import torch
from PIL import ImageOps
from scipy.cluster import hierarchy
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, normalize

from captum_common.layers.hooks import eagerly, tensors_in
from captum_common.maps import resize
from captum_common.normalisation import IMAGENET

from ..reporting.pictures import jpeg_url
from .cues import Alteration, Draw
from .pixels import to_photo, to_pixels
from .studio import Box, Photo, Studio
from .trials import Effect, Trial

ENCODER = "resnet18.a1_in1k"
BY_MODEL = "the model's own features"
BY_ENCODER = f"the features of {ENCODER}, since the model shows only its outputs"
BY_OUTPUTS = f"the model's outputs, since it shows no features and {ENCODER} could not be fetched"

# A map is divided into so many cells per axis, and a crop spans the second number of them.
_N_CELLS = 20
_CROP_CELLS = 8
_CROPS_PER_IMAGE = 3
# A further crop of an image must be this share as bright as the brightest.
_LEAST_BRIGHTNESS = 0.4
_MOST_GROUPS = 6
_CROPS_PER_GROUP = 4
# Groups whose mean features have a cosine above this show the same thing.
_SAME_THING = 0.3
_N_RECIPIENTS = 12
_MOST_CROPS_SHOWN = 6
_SHOWN_PIXELS = 96
_ENCODER_PIXELS = 96


class Crop(NamedTuple):
    """A crop is a part of one image, whose box is in shares of the model's input."""

    photo: Photo
    box: Box

    def slices(self) -> tuple[slice, slice, slice]:
        height, width = self.photo.pixels.shape[1:]
        x0, y0, x1, y1 = self.box
        rows = slice(int(y0 * height), math.ceil(y1 * height))
        return slice(None), rows, slice(int(x0 * width), math.ceil(x1 * width))

    def pixels(self) -> Tensor:
        return self.photo.pixels[self.slices()]


class ShownCrop(NamedTuple):
    """This is a crop as it is reported. Its box is in shares of the whole file."""

    file: str
    box: Box
    url: str | None


class Group(NamedTuple):
    """A group holds crops that look alike to the model, the most telling first.

    Attributes:
        effect: What pasting them does to the images of other classes.
        removal: How far the class's log-odds fall without one, beyond the control's fall.
        crops: The crops.
    """

    effect: Effect
    removal: float
    crops: Sequence[ShownCrop]


def groups_of_evidence(
    studio: Studio, trial: Trial, mapped: Sequence[tuple[Photo, Tensor]], class_index: int
) -> tuple[list[Group], str]:
    """Return a class's groups, the strongest first, and the words for what has grouped them."""
    crops = [crop for photo, heat in mapped for crop in _brightest_crops(photo, heat)]
    if not crops:
        return [], BY_MODEL
    log_odds, features, grouped_by = _features_of(studio, crops)
    order = log_odds[:, class_index].argsort(descending=True, stable=True).tolist()
    labels = _clusters(features)

    groups = []
    for label in dict.fromkeys(labels[order]):
        own_crops = [crops[number] for number in order if labels[number] == label]
        answers = trial.answers(_Patches(own_crops), trial.numbers[:_N_RECIPIENTS])
        shown = [_shown(crop, place < _MOST_CROPS_SHOWN) for place, crop in enumerate(own_crops)]
        removal = _removal(studio, trial, own_crops[:_MOST_CROPS_SHOWN], class_index)
        groups.append(Group(answers.effect_on(class_index), removal, shown))
    return sorted(groups, key=lambda group: group.effect.shift, reverse=True), grouped_by


def _brightest_crops(photo: Photo, heat: Tensor) -> Iterator[Crop]:
    """Yield the crops of one image in which its map is brightest. They overlap only a little."""
    cells = torch.nn.functional.adaptive_avg_pool2d(heat[None], _N_CELLS).clone()
    brightest = float(avg_pool2d(cells, _CROP_CELLS, stride=1).max())
    for _ in range(_CROPS_PER_IMAGE):
        brightness = avg_pool2d(cells, _CROP_CELLS, stride=1)[0]
        if brightness.max() <= _LEAST_BRIGHTNESS * brightest:
            return
        top, left = divmod(int(brightness.argmax()), len(brightness))
        cells[:, top : top + _CROP_CELLS, left : left + _CROP_CELLS] = 0
        corners = (left, top, left + _CROP_CELLS, top + _CROP_CELLS)
        x0, y0, x1, y1 = (corner / _N_CELLS for corner in corners)
        yield Crop(photo, (x0, y0, x1, y1))


def _features_of(studio: Studio, crops: Sequence[Crop]) -> tuple[Tensor, Tensor, str]:
    """Return the log-odds of the enlarged crops, their features, and the words for those."""
    heads = [
        module
        for module in studio.setup.model.module.modules()
        if isinstance(module, nn.Linear | nn.Conv2d)
    ]
    latest_input: list[Tensor] = []
    inputs_of_head: list[Tensor] = []

    def note_input(_module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        latest_input[:] = tensors_in(arguments)[:1]

    def keep_last_input(_module: nn.Module, arguments: tuple[Tensor, ...], _output: object) -> None:
        # The last layer with weights is the head, and its input is what the model has made of it.
        inputs_of_head.extend(
            tensor.flatten(1).float().cpu()
            for tensor in latest_input
            if tensor.ndim > 1 and len(tensor) == len(arguments[0])
        )

    with ExitStack() as stack:
        stack.enter_context(eagerly())
        for module in heads:
            stack.enter_context(module.register_forward_pre_hook(note_input))
        if heads:
            stack.enter_context(studio.setup.model.module.register_forward_hook(keep_last_input))
        log_odds = studio.log_odds(resize(crop.pixels()[None], studio.size)[0] for crop in crops)
    if sum(map(len, inputs_of_head)) == len(crops):
        return log_odds, torch.cat(inputs_of_head), BY_MODEL

    size = (_ENCODER_PIXELS, _ENCODER_PIXELS)
    pixels = torch.stack([to_pixels(to_photo(crop.pixels()).resize(size)) for crop in crops])
    with suppress(OSError), torch.no_grad():
        return log_odds, load_encoder()(IMAGENET.apply(pixels)), BY_ENCODER
    return log_odds, log_odds, BY_OUTPUTS


@cache
def load_encoder() -> nn.Module:
    # Building a network draws its first weights, which must not move the user's generator.
    with torch.random.fork_rng(devices=[]):
        return timm.create_model(ENCODER, pretrained=True, num_classes=0).eval()


def _clusters(features: Tensor) -> np.ndarray:
    """Return a group's number for each row, by Ward's clustering of the centred features."""
    n_groups = min(len(features) // _CROPS_PER_GROUP, _MOST_GROUPS)
    if n_groups < 2:
        return np.zeros(len(features), dtype=int)
    directions = normalize(features - features.mean(0)).double()
    tree = hierarchy.linkage(directions.numpy(), "ward")
    labels = hierarchy.fcluster(tree, n_groups, "maxclust")

    centres = {
        label: normalize(directions[labels == label].mean(0), dim=0) for label in set(labels)
    }
    for label, centre in centres.items():
        for other, other_centre in centres.items():
            if other < label and other in labels and centre @ other_centre > _SAME_THING:
                labels[labels == label] = other
    return labels


class _Patches(Alteration):
    """This pastes one of some crops where it was cut. Its control is an unrelated image's."""

    def __init__(self, crops: Sequence[Crop]) -> None:
        self._crops = crops

    def applied(self, photo: Photo, draw: Draw) -> Tensor:
        crop = self._chosen(draw)
        return _with_part(photo, crop, crop.photo)

    def control(self, photo: Photo, draw: Draw) -> Tensor:
        return _with_part(photo, self._chosen(draw), draw.stranger)

    def _chosen(self, draw: Draw) -> Crop:
        return self._crops[int(torch.randint(len(self._crops), (), generator=draw.generator))]


def _with_part(photo: Photo, crop: Crop, source: Photo) -> Tensor:
    """Return a photo's pixels, with those of the source in the place of a crop."""
    pixels = photo.pixels.clone()
    pixels[crop.slices()] = source.pixels[crop.slices()]
    return pixels


def _removal(studio: Studio, trial: Trial, crops: Sequence[Crop], class_index: int) -> float:
    """Return the mean fall of the log-odds when a crop is covered, and not a place far from it."""

    def covered() -> Iterator[Tensor]:
        for number, crop in enumerate(crops):
            x0, y0, x1, y1 = crop.box
            left = 0 if x0 + x1 > 1 else 1 - (x1 - x0)
            top = 0 if y0 + y1 > 1 else 1 - (y1 - y0)
            far_crop = Crop(crop.photo, (left, top, left + x1 - x0, top + y1 - y0))
            stranger = trial.draw(number).stranger
            yield _with_part(crop.photo, crop, stranger)
            yield _with_part(crop.photo, far_crop, stranger)

    without, with_control = studio.log_odds(covered())[:, class_index].view(-1, 2).T
    return float((with_control - without).mean())


def _shown(crop: Crop, has_picture: bool) -> ShownCrop:
    url = None
    if has_picture:
        url = jpeg_url(ImageOps.contain(to_photo(crop.pixels()), (_SHOWN_PIXELS, _SHOWN_PIXELS)))
    return ShownCrop(crop.photo.item.name, crop.photo.in_the_file(crop.box), url)
