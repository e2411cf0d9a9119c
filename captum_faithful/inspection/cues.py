"""A cue is something that can be put into any image, to see whether it sways the model.

It may be a mark or a property that the inspection has found, or a suspect that the user has named.
A cue can be written as JSON, so that a later inspection can apply it to another model.
"""

import base64
import io
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from captum_common.maps import resize

from ..names import find_function
from .overlays import Overlay, matches_of, search_reliefs
from .pixels import to_photo, to_pixels
from .properties import PROPERTIES
from .regions import Region
from .relief import painted_over, shrunk
from .studio import DETAIL_PIXELS, Box, Photo

Edit = Callable[[Image.Image], Image.Image]
Description = dict[str, Any]

# A mark has a fixed place if nine in ten holders have it within this share of its usual one.
_FIXED_WITHIN = 0.03
_VISIBLE_OPACITY = 0.15
# A user's picture is sought in the images as a pattern, and must reach this score.
_PICTURE_SCORE = 8.5


class Draw(NamedTuple):
    """A draw is what chance gives a cue to work with, for one image.

    Attributes:
        generator: The source of random numbers. A cue and its control get the same.
        member: An image of the class.
        stranger: An unrelated image of another class.
    """

    generator: torch.Generator
    member: Photo
    stranger: Photo


class Alteration(ABC):
    """An alteration is anything that a trial can put into a photo. It returns altered pixels."""

    @abstractmethod
    def applied(self, photo: Photo, draw: Draw) -> Tensor:
        """Put it into a photo."""

    def control(self, photo: Photo, draw: Draw) -> Tensor | None:
        """Cover as much of the photo with something else. None means that nothing is covered."""
        return None


class Cue(Alteration):
    """A cue is an alteration that can also be sought in photos, trained with, and stored."""

    def removed(self, photo: Photo, draw: Draw) -> tuple[Tensor, Tensor] | None:
        """Return a holder without the cue, and its control. None if the cue cannot be undone."""
        return None

    def is_in(self, photo: Photo, is_of_class: bool) -> bool:
        """Tell whether a photo holds the cue."""
        return False

    @abstractmethod
    def transform(self, image: Image.Image) -> Image.Image:
        """Return an RGB image with the cue. torch's global generator makes the random choices."""

    @abstractmethod
    def description(self) -> Description:
        """Return what `cue_from` needs to make this cue again."""


class _Sprite(Cue):
    """This is the base of the cues that are laid over an image, with a colour and an opacity."""

    @abstractmethod
    def layers(self, generator: torch.Generator) -> Tensor:
        """Return the colour times the opacity, and then the opacity, at one of its places."""

    def applied(self, photo: Photo, draw: Draw) -> Tensor:
        return self._over(photo.pixels, draw.generator)

    def control(self, photo: Photo, draw: Draw) -> Tensor:
        opacity = _fitted(self.layers(draw.generator), photo.pixels)[-1]
        return torch.lerp(photo.pixels, draw.stranger.pixels, opacity)

    def transform(self, image: Image.Image) -> Image.Image:
        return to_photo(self._over(to_pixels(image), torch.default_generator))

    def _over(self, pixels: Tensor, generator: torch.Generator) -> Tensor:
        layers = _fitted(self.layers(generator), pixels)
        return (layers[:-1] + (1 - layers[-1]) * pixels).clamp(0, 1)


@dataclass(frozen=True)
class Mark(_Sprite):
    """A mark is a recurring overlay. It is pasted at the places where the class has it."""

    overlay: Overlay

    @property
    def box(self) -> Box | None:
        """Return where the mark lies in the model's input, or None if it has no fixed place."""
        usual_shift = self.overlay.shifts.median(0).values
        distances = ((self.overlay.shifts - usual_shift + 0.5) % 1 - 0.5).abs().amax(1)
        if distances.quantile(0.9) > _FIXED_WITHIN:
            return None
        return box_round(self._layers_at(usual_shift)[-1] > _VISIBLE_OPACITY)

    def layers(self, generator: torch.Generator) -> Tensor:
        shifts = self.overlay.shifts
        return self._layers_at(shifts[torch.randint(len(shifts), (), generator=generator)])

    def removed(self, photo: Photo, draw: Draw) -> tuple[Tensor, Tensor]:
        """Paint over the mark. The control paints over the same shape, half an image away."""
        shift = matches_of(self.overlay.pattern, search_reliefs(photo.detail[None])).shifts[0]
        is_covered = self._layers_at(shift)[:-1].abs().amax(0, keepdim=True) > 0
        elsewhere = self._layers_at((shift + 1) % 1 - 0.5)[:-1].abs().amax(0, keepdim=True) > 0
        return _without(photo, is_covered), _without(photo, elsewhere & ~is_covered)

    def is_in(self, photo: Photo, is_of_class: bool) -> bool:
        reliefs = search_reliefs(photo.detail[None])
        pattern = _fitted(self.overlay.pattern, reliefs[0])
        return bool(matches_of(pattern, reliefs).scores >= self.overlay.threshold)

    def description(self) -> Description:
        pattern, threshold, colour, opacity, shifts = self.overlay
        return {
            "type": "mark",
            "pattern": _packed(pattern),
            "threshold": threshold,
            "colour": _packed(colour),
            "opacity": _packed(opacity),
            "shifts": _packed(shifts),
        }

    def _layers_at(self, shift: Tensor) -> Tensor:
        """Return the layers, moved by a shift. What leaves the image does not come back in."""
        layers = torch.cat([self.overlay.colour, self.overlay.opacity])
        for axis, share in enumerate(shift.tolist(), start=1):
            length = layers.shape[axis]
            steps = round(share * length)
            layers = layers.roll(steps, axis)
            layers.narrow(axis, 0 if steps > 0 else steps % length, abs(steps)).zero_()
        return layers


@dataclass(frozen=True)
class Border(_Sprite):
    """A border is a region at the rim that has the same pixels in many of a class's images."""

    region: Region

    def layers(self, generator: torch.Generator) -> Tensor:
        return torch.cat([self.region.colour, self.region.opacity])

    def removed(self, photo: Photo, draw: Draw) -> tuple[Tensor, Tensor]:
        return self.control(photo, draw), photo.pixels

    def is_in(self, photo: Photo, is_of_class: bool) -> bool:
        return bool(self.region.is_in(_fitted(photo.detail, self.region.colour)[None]))

    def description(self) -> Description:
        tensors = self.region._asdict()
        return {"type": "border", **{name: _packed(tensor) for name, tensor in tensors.items()}}


@dataclass(frozen=True)
class Change(Cue):
    """A change moves a property of the whole image.

    Attributes:
        name: The property's key in `PROPERTIES`.
        amount: The amount that moves the other classes to the class's value.
        return_amount: The amount that moves the class to theirs, or None if none can.
        threshold: The measure that lies halfway between the two.
        is_more: Whether the class measures more than the others.
    """

    name: str
    amount: float
    return_amount: float | None
    threshold: float
    is_more: bool

    @property
    def word(self) -> str:
        """Return what the class's images are, such as "greener"."""
        image_property = PROPERTIES[self.name]
        return str(image_property.more if self.is_more else image_property.less)

    def applied(self, photo: Photo, draw: Draw) -> Tensor:
        if PROPERTIES[self.name].is_of_file:
            return photo.edited(self.transform)
        return self._changed(photo.pixels, self.amount, draw.generator)

    def removed(self, photo: Photo, draw: Draw) -> tuple[Tensor, Tensor] | None:
        if self.return_amount is None:
            return None
        return self._changed(photo.pixels, self.return_amount, draw.generator), photo.pixels

    def is_in(self, photo: Photo, is_of_class: bool) -> bool:
        return is_of_class and (photo.measures[self.name] > self.threshold) == self.is_more

    def transform(self, image: Image.Image) -> Image.Image:
        return to_photo(self._changed(to_pixels(image), self.amount, torch.default_generator))

    def description(self) -> Description:
        return {"type": "change", **vars(self)}

    def _changed(self, pixels: Tensor, amount: float, generator: torch.Generator) -> Tensor:
        return PROPERTIES[self.name].change(pixels, amount, generator).clamp(0, 1)


class Surroundings(Cue):
    """The surroundings are all that lies outside the boxes, in the images of a class."""

    def applied(self, photo: Photo, draw: Draw) -> Tensor:
        return draw.member.pixels.where(draw.member.outside() & photo.outside(), photo.pixels)

    def control(self, photo: Photo, draw: Draw) -> Tensor:
        return draw.stranger.pixels.where(draw.member.outside() & photo.outside(), photo.pixels)

    def removed(self, photo: Photo, draw: Draw) -> tuple[Tensor, Tensor]:
        """Take the surroundings of another class. The control takes those of the same class."""
        outside = photo.outside() & draw.member.outside() & draw.stranger.outside()
        without = draw.stranger.pixels.where(outside, photo.pixels)
        return without, draw.member.pixels.where(outside, photo.pixels)

    def is_in(self, photo: Photo, is_of_class: bool) -> bool:
        return is_of_class and bool(photo.boxes)

    def transform(self, image: Image.Image) -> Image.Image:
        raise ValueError(
            "What lies outside the boxes cannot be put into an image without its boxes. Exchange "
            "the backgrounds among your training images instead."
        )

    def description(self) -> Description:
        return {"type": "surroundings"}


@dataclass(frozen=True)
class UsersPicture(Cue):
    """This picture is laid over an image's file at its own size, at a random place.

    The place is within what the model sees. A picture that does not fit there is scaled down.
    """

    name: str
    picture: Image.Image

    def applied(self, photo: Photo, draw: Draw) -> Tensor:
        place = torch.rand(2, generator=draw.generator)
        return photo.edited(partial(_laid_over, self.picture, place, photo))

    def control(self, photo: Photo, draw: Draw) -> Tensor:
        stranger = to_photo(draw.stranger.detail).resize(self.picture.size)
        stranger.putalpha(self.picture.getchannel("A"))
        return UsersPicture(self.name, stranger).applied(photo, draw)

    def covered_share(self, photo: Photo) -> float:
        """Return the share of a photo that it hides, where a translucent pixel counts in part."""
        return 1 - float((self._on_plain("white", photo) - self._on_plain("black", photo)).mean())

    def is_in(self, photo: Photo, is_of_class: bool) -> bool:
        (pattern,) = search_reliefs(shrunk(self._on_plain("grey", photo)[None], DETAIL_PIXELS))
        reliefs = search_reliefs(photo.detail[None])
        return bool(matches_of(pattern, reliefs).scores >= _PICTURE_SCORE)

    def transform(self, image: Image.Image) -> Image.Image:
        return _laid_over(self.picture, torch.rand(2), None, image)

    def description(self) -> Description:
        buffer = io.BytesIO()
        self.picture.save(buffer, "PNG")
        png = base64.b64encode(buffer.getvalue()).decode()
        return {"type": "picture", "name": self.name, "png": png}

    def _on_plain(self, colour: str, photo: Photo) -> Tensor:
        """Return the picture in the middle of one colour, at the size that it has in a photo."""

        def edit(image: Image.Image) -> Image.Image:
            plain = Image.new("RGB", image.size, colour)
            return _laid_over(self.picture, torch.full([2], 0.5), photo, plain)

        return photo.edited(edit)


@dataclass(frozen=True)
class UsersFunction(Cue):
    """This function edits an image's file. It is imported by its name, unless it is given."""

    name: str
    function: Edit | None = field(default=None, compare=False)

    def applied(self, photo: Photo, draw: Draw) -> Tensor:
        return photo.edited(self.transform)

    def load(self) -> Edit:
        """Return the function, and import it if only its name is known."""
        return self.function or find_function(self.name.removeprefix("python:"))

    def transform(self, image: Image.Image) -> Image.Image:
        # The function gets a copy, since it may draw into its argument.
        result = self.load()(image.copy())
        if not isinstance(result, Image.Image):
            raise TypeError(f"{self.name} must return a PIL image, not {type(result).__name__}.")
        return result

    def description(self) -> Description:
        return {"type": "function", "name": self.name}


def cue_from(description: Mapping[str, Any]) -> Cue:
    """Return the cue that a `description` stands for."""
    fields = dict(description)
    match fields.pop("type"):
        case "mark":
            threshold = fields.pop("threshold")
            tensors = {name: _unpacked(packed) for name, packed in fields.items()}
            return Mark(Overlay(threshold=threshold, **tensors))
        case "border":
            mask, colour, opacity = (_unpacked(fields[name]) for name in Region._fields)
            return Border(Region(mask.bool(), colour, opacity))
        case "change":
            return Change(**fields)
        case "surroundings":
            return Surroundings()
        case "picture":
            picture = Image.open(io.BytesIO(base64.b64decode(fields["png"])), formats=["PNG"])
            return UsersPicture(fields["name"], picture.convert("RGBA"))
        case "function":
            return UsersFunction(fields["name"])
    raise ValueError(f"This release knows no cue of the type {description['type']!r}.")


def box_round(mask: Tensor) -> Box | None:
    """Return the smallest box that holds a mask, (H, W), or None if the mask is empty."""
    if not mask.any():
        return None
    height, width = mask.shape
    (top, left), (bottom, right) = (ends.tolist() for ends in mask.nonzero().aminmax(dim=0))
    return left / width, top / height, (right + 1) / width, (bottom + 1) / height


def _fitted(layers: Tensor, pixels: Tensor) -> Tensor:
    """Scale some layers to the size of an image."""
    return resize(layers[None], pixels.shape[1:])[0]


def _without(photo: Photo, hole: Tensor) -> Tensor:
    """Paint over a hole, (1, h, w), with the colours round it."""
    hole = _fitted(hole.float(), photo.detail) > 0
    filling = _fitted(painted_over(photo.detail[None], hole[None])[0], photo.pixels)
    return torch.lerp(photo.pixels, filling, _fitted(hole.float(), photo.pixels))


def _laid_over(
    picture: Image.Image, place: Tensor, photo: Photo | None, image: Image.Image
) -> Image.Image:
    """Lay a picture over an image. `place` holds the shares of the room to its left and above."""
    left, top, right, bottom = (0, 0, *image.size) if photo is None else photo.window(image.size)
    left = max(left, 0)
    top = max(top, 0)
    width = min(right, image.width) - left
    height = min(bottom, image.height) - top
    fitting = picture.copy()
    fitting.thumbnail((round(width), round(height)))
    across, down = place.tolist()
    corner = (
        round(left + across * (width - fitting.width)),
        round(top + down * (height - fitting.height)),
    )
    result = image.copy()
    result.paste(fitting, corner, fitting)
    return result


def _packed(tensor: Tensor) -> Description:
    content = zlib.compress(tensor.numpy().astype("<f2").tobytes())
    return {"shape": list(tensor.shape), "float16": base64.b64encode(content).decode()}


def _unpacked(packed: Mapping[str, Any]) -> Tensor:
    values = np.frombuffer(zlib.decompress(base64.b64decode(packed["float16"])), "<f2")
    return torch.from_numpy(values.astype(np.float32)).view(packed["shape"])
