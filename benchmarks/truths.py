"""Run every method that needs no transformer on toy models whose true map is known.

Each toy model reads how much is left of one or two rectangles of a real photo, which are its
causes. A figure is the least share of any cause that lies in the map's top pixels, twice as many as
the causes have. For the indifferent model, it is the map's correlation with the photo's edges.

The tests use these models too.
"""

import argparse
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from statistics import mean
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from captum_faithful import evaluate, load_model, read_image, register_method, sample_photo
from captum_faithful.models.preprocessing import plain
from captum_metrics import edges

from .black_boxes import greedy_search, shap_bpt, shap_partition
from .comparison import FunctionExplainer, print_cells, print_heading, stop_at_failure

SIZE = 224
PHOTOS = ("cat", "coffee")
BUILT_IN_METHODS = (
    "mhe",
    "mhe-e",
    "mhe-pro",
    "mhe:gradients=False",
    "mhe-e:gradients=False",
    "mhe-pro:gradients=False",
    "mhe:preset=paper",
    "rise",
    "sobol",
    "occlusion",
    "integrated-gradients",
    "saliency",
    "edges",
)
BLACK_BOXES = {
    "shap Partition": shap_partition,
    "ShapBPT": shap_bpt,
    "Greedy search": greedy_search,
}
METHODS = (*BUILT_IN_METHODS, *BLACK_BOXES)

Box = tuple[float, float, float, float]  # These are x0, y0, x1 and y1, as shares of the image.
LEFT = (0.1, 0.15, 0.35, 0.4)
RIGHT = (0.6, 0.55, 0.85, 0.8)
SMALL = (0.62, 0.3, 0.62 + 12 / 224, 0.3 + 12 / 224)
_FLAT_COLOUR = 1.5
_LEAST_MAGNITUDE = 0.05  # A photo's values stay so far from the zero of a masked pixel.


class Truth(NamedTuple):
    """A truth says what a toy model responds to.

    Attributes:
        logit: Computes the logit from the share that is left of each cause, and then of each
            opposing box.
        causes: These boxes speak for the class.
        opposition: These boxes speak against it.
        flat: If true, the causes are painted over in one colour.
    """

    logit: Callable[..., Tensor]
    causes: Sequence[Box]
    opposition: Sequence[Box] = ()
    flat: bool = False


def _single_cause(share: Tensor) -> Tensor:
    """Return a logit that rises from -5 without the cause to 3 with all of it."""
    return 8 * share - 5


def _either_cause(first: Tensor, second: Tensor) -> Tensor:
    return _single_cause(torch.maximum(first, second))


def _both_causes(first: Tensor, second: Tensor) -> Tensor:
    return _single_cause(torch.minimum(first, second))


def _opposed_cause(cause: Tensor, opposition: Tensor) -> Tensor:
    return 7 * cause - 3.5 * opposition - 2.3


TRUTHS = {
    "indifferent": Truth(_single_cause, [(0, 0, 1, 1)]),
    "flat cause": Truth(_single_cause, [RIGHT], flat=True),
    "12 pixels": Truth(_single_cause, [SMALL]),
    "1% of the image": Truth(_single_cause, [(0.2, 0.66, 0.3, 0.76)]),
    "either suffices": Truth(_either_cause, [LEFT, RIGHT]),
    "both needed": Truth(_both_causes, [LEFT, RIGHT]),
    "opposition": Truth(_opposed_cause, [LEFT], opposition=[RIGHT]),
    "corner": Truth(_single_cause, [(0.86, 0.86, 1, 1)]),
    "crop": Truth(_single_cause, [(0.25, 0.25, 0.75, 0.75)]),
}


class Planted(nn.Module):
    """This model reads how much of the photo is left in each box, and nothing of what that shows.

    It has two classes, and the truth gives the logit of class 1.
    """

    def __init__(self, truth: Truth, image: Tensor) -> None:
        super().__init__()
        size = image.shape[-1]
        self.truth = truth
        self.image = image.clone()
        self.causes = [_box_mask(box, size) for box in truth.causes]
        self.opposition = [_box_mask(box, size) for box in truth.opposition]
        if truth.flat:
            for cause in self.causes:
                self.image[..., cause] = _FLAT_COLOUR
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        # A pixel that is whole gives 1, and one that is masked to zero gives 0.
        share_left = (images / self.image).clamp(-1, 2).mean(1)
        shares = [share_left[:, region].mean(1) for region in self.causes + self.opposition]
        logit = self.truth.logit(*shares)
        return torch.stack([torch.zeros_like(logit), logit], 1)


def photo(name: str, size: int) -> Tensor:
    """Return a sample photo as a normalised input, (1, 3, size, size), with no value near zero."""
    preprocess = plain((size, size), resize=size)
    image = preprocess(read_image(sample_photo(name)))[None]
    return torch.where(image.abs() < _LEAST_MAGNITUDE, _LEAST_MAGNITUDE, image)


def coverage(attribution: Tensor, regions: Sequence[Tensor]) -> float:
    """Return the least share of any region that lies in the map's top pixels.

    The top pixels are twice as many as the regions have, but at most half of the image.

    Args:
        attribution: One map, (1, C, h, w).
        regions: Boolean masks, each (H, W).
    """
    summed = attribution.sum(1, keepdim=True)
    values = interpolate(summed, regions[0].shape, mode="bilinear")[0, 0]
    n_region_pixels = sum(int(region.sum()) for region in regions)
    n_top = min(2 * n_region_pixels, values.numel() // 2)
    threshold = values.flatten().sort(descending=True).values[n_top]
    is_top = values > threshold
    return min(float(is_top[region].float().mean()) for region in regions)


def score_method(name: str, truth_name: str, photo_name: str) -> float:
    """Return one of the `METHODS`' figure for one toy model on one photo."""
    model = Planted(TRUTHS[truth_name], photo(photo_name, SIZE))
    heat = _make_map(name, model)
    if truth_name != "indifferent":
        return coverage(heat[None, None], model.causes)
    pair = torch.stack([heat.flatten(), edges(model.image)[0, 0].flatten()])
    # A flat map has no correlation, and counts as unlike the edges.
    return float(pair.corrcoef()[0, 1].nan_to_num(0.0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", default=METHODS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    print_heading(list(TRUTHS))
    for name in arguments.rows:
        cells = [name]
        for truth_name in TRUTHS:
            figures = [score_method(name, truth_name, photo_name) for photo_name in PHOTOS]
            cells.append(f"{mean(figures):.2f}")
        print_cells(cells)


def _make_map(name: str, model: Planted) -> Tensor:
    """Return a method's map of class 1, (H, W), from an evaluation of the model's one image."""
    method = name
    if name in BLACK_BOXES:
        method = "black-box"
        register_method(method, partial(FunctionExplainer, BLACK_BOXES[name]))
    loaded = load_model(model, size=SIZE, transform="imagenet", output="logits", device="cpu")
    dataset = [model.image[0]]
    with tempfile.TemporaryDirectory() as out:
        # Only the map is wanted, so the metric is the cheapest one.
        results = evaluate(dataset, loaded, method, "area", out=out, target=1, show_progress=False)
        stop_at_failure(results)
        return results.map(method, results.images[0])


def _box_mask(box: Box, size: int) -> Tensor:
    x0, y0, x1, y1 = (round(edge * size) for edge in box)
    mask = torch.zeros(size, size, dtype=torch.bool)
    mask[y0:y1, x0:x1] = True
    return mask


if __name__ == "__main__":
    main()
