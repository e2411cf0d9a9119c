"""Models whose true map is known, over real photos. The tests and `known_truth` share them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from captum_faithful import read_image, sample_photo
from captum_faithful.models.preprocessing import plain

Box = tuple[float, float, float, float]  # x0, y0, x1, y1, as shares of the image
LEFT, RIGHT = (0.1, 0.15, 0.35, 0.4), (0.6, 0.55, 0.85, 0.8)
SMALL = (0.62, 0.3, 0.62 + 12 / 224, 0.3 + 12 / 224)


class Truth(NamedTuple):
    logit: Callable[..., Tensor]  # from how much is left of each cause, and of the opposition
    causes: Sequence[Box]
    opposition: Sequence[Box] = ()
    flat: bool = False  # the causes are painted over in one colour


def _one(left: Tensor) -> Tensor:
    return 8 * left - 5


TRUTHS = {
    "indifferent": Truth(_one, [(0, 0, 1, 1)]),
    "flat cause": Truth(_one, [RIGHT], flat=True),
    "12 pixels": Truth(_one, [SMALL]),
    "1% of the image": Truth(_one, [(0.2, 0.66, 0.3, 0.76)]),
    "either suffices": Truth(lambda a, b: _one(torch.maximum(a, b)), [LEFT, RIGHT]),
    "both needed": Truth(lambda a, b: _one(torch.minimum(a, b)), [LEFT, RIGHT]),
    "opposition": Truth(lambda a, against: 7 * a - 3.5 * against - 2.3, [LEFT], [RIGHT]),
    "corner": Truth(_one, [(0.86, 0.86, 1, 1)]),
    "crop": Truth(_one, [(0.25, 0.25, 0.75, 0.75)]),  # it sees nothing else
}


def region(box: Box, size: int) -> Tensor:
    x0, y0, x1, y1 = (round(edge * size) for edge in box)
    inside = torch.zeros(size, size, dtype=torch.bool)
    inside[y0:y1, x0:x1] = True
    return inside


def photo(name: str, size: int) -> Tensor:
    """(1, 3, size, size), normalised, and nowhere the zero that stands for a masked pixel."""
    x = plain((size, size), size)(read_image(sample_photo(name)))[None]
    return torch.where(x.abs() < 0.05, 0.05, x)


class Planted(nn.Module):
    """It reads how much of the photo is left in each region, and nothing of what that shows."""

    def __init__(self, truth: Truth, image: Tensor) -> None:
        super().__init__()
        self.truth, self.image = truth, image.clone()
        self.causes = [region(box, image.shape[-1]) for box in truth.causes]
        self.opposition = [region(box, image.shape[-1]) for box in truth.opposition]
        for cause in self.causes if truth.flat else ():
            self.image[..., cause] = 1.5
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        left = (x / self.image).clamp(-1, 2).mean(1)
        shares = [left[:, inside].mean(1) for inside in (*self.causes, *self.opposition)]
        logit = self.truth.logit(*shares)
        return torch.stack([torch.zeros_like(logit), logit], 1)


def coverage(attribution: Tensor, regions: Sequence[Tensor]) -> float:
    """The least share of any region that lies in the map's top pixels, twice as many as theirs."""
    values = interpolate(attribution.sum(1, keepdim=True), regions[0].shape, mode="bilinear")[0, 0]
    n_top = min(2 * sum(int(inside.sum()) for inside in regions), values.numel() // 2)
    top = values > values.flatten().sort(descending=True).values[n_top]
    return min(float(top[inside].float().mean()) for inside in regions)
