"""This module helps to put a method's scores into perspective.

The controls `centre`, `edges` and `everything` are maps that never ask the model. A method that
does not beat them has explained nothing. `group_by_confidence` shows whether a score holds on hard
images as it does on easy ones.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from captum_common.arguments import working_dtype
from captum_common.axes import Axes, check_axes, in_users_layout
from captum_common.batch import image_batch
from captum_common.checks import check_integer
from captum_common.maps import gaussian, min_max, smoothed

from ._inputs import Images

Numbers = Tensor | np.ndarray | Sequence[float]

# Both sigmas are shares of each side, so that the controls look alike at any resolution.
_CENTRE_SIGMA = 0.25
_EDGE_BLUR_SIGMA = 0.04


def centre(inputs: Images, *, input_axes: Axes = None) -> Tensor:
    """Return a Gaussian blob in the middle, where photographers put things, (B, 1, H, W)."""
    axes = check_axes(input_axes)
    images = image_batch(inputs, axes)
    # Along each axis, the offsets of the pixels from the middle run from about -0.5 to 0.5.
    axis_offsets = [(torch.arange(length) + 0.5) / length - 0.5 for length in images.shape[2:]]
    offsets = torch.stack(torch.meshgrid(*axis_offsets, indexing="ij"))
    distances = offsets.square().sum(0).sqrt()
    blob = gaussian(distances, _CENTRE_SIGMA).to(images.device)
    return in_users_layout(_maps_of_ones(images) * blob, axes)


def edges(inputs: Images, *, input_axes: Axes = None) -> Tensor:
    """Return the smoothed size of the image's own gradient, in [0, 1], (B, 1, H, W).

    This tends to find objects, since they have more detail than their background.
    """
    axes = check_axes(input_axes)
    images = image_batch(inputs, axes)
    # An axis of a single pixel has no slope.
    long_axes = [axis for axis in range(2, images.ndim) if images.shape[axis] > 1]
    slopes_per_axis = torch.gradient(images.to(working_dtype(images)), dim=long_axes)
    steepness = torch.cat(slopes_per_axis, dim=1).norm(dim=1, keepdim=True)
    return in_users_layout(min_max(smoothed(steepness, _EDGE_BLUR_SIGMA)), axes)


def everything(inputs: Images, *, input_axes: Axes = None) -> Tensor:
    """Return a map of ones with a single zero in the first corner, (B, 1, H, W).

    It explains nothing, and yet scores well on `dis` and `pnn`. The zero is there because the
    metrics give NaN for a constant map.
    """
    axes = check_axes(input_axes)
    maps = _maps_of_ones(image_batch(inputs, axes))
    maps.flatten(1)[:, 0] = 0
    return in_users_layout(maps, axes)


class ConfidenceGroups(NamedTuple):
    """These groups summarise the scores in bins of confidence, all of the same width.

    Attributes:
        edges: The edges of the bins, (bins + 1,), from 0 to 1. A bin includes its lower edge, and
            the last bin includes 1 as well.
        counts: The number of scores in each bin that are not NaN, (bins,).
        means: The mean of each bin, (bins,). It is NaN for an empty bin.
        standard_errors: The standard error of each mean, (bins,). It is NaN for a bin with fewer
            than two scores.
    """

    edges: Tensor
    counts: Tensor
    means: Tensor
    standard_errors: Tensor


def group_by_confidence(
    scores: Numbers, confidences: Numbers, *, n_bins: int = 5
) -> ConfidenceGroups:
    """Return the mean of a score in each bin of the model's confidence.

    This is the CoIBA paper's difficulty-aware analysis.

    Args:
        scores: Any metric's score for each example, (B,). Those that are NaN are left out.
        confidences: The model's confidence on each clean example, (B,), from 0 to 1.
        n_bins: The number of bins.

    Examples:
        >>> gain = insertion(model, images, maps) - deletion(model, images, maps)
        >>> group_by_confidence(gain, model(images).softmax(1).amax(1)).means
    """
    scores = torch.as_tensor(scores).detach().cpu()
    confidences = torch.as_tensor(confidences).detach().cpu()
    _check_scores_and_confidences(scores, confidences)
    check_integer("n_bins", n_bins)
    bin_edges = torch.arange(n_bins + 1).double() / n_bins

    is_defined = ~scores.isnan()
    defined_scores = scores[is_defined].double()
    bins = _bin_numbers(confidences[is_defined], bin_edges)
    counts = bins.bincount(minlength=n_bins)
    means = bins.bincount(weights=defined_scores, minlength=n_bins) / counts
    squared_deviations = (defined_scores - means[bins]) ** 2
    degrees_of_freedom = (counts - 1).clamp(min=0)
    variances = bins.bincount(weights=squared_deviations, minlength=n_bins) / degrees_of_freedom
    return ConfidenceGroups(bin_edges, counts, means, (variances / counts).sqrt())


def _maps_of_ones(images: Tensor) -> Tensor:
    return images.new_ones(len(images), 1, *images.shape[2:], dtype=working_dtype(images))


def _check_scores_and_confidences(scores: Tensor, confidences: Tensor) -> None:
    if scores.ndim != 1 or scores.shape != confidences.shape:
        raise ValueError(
            f"scores and confidences must both be (B,), not {tuple(scores.shape)} and "
            f"{tuple(confidences.shape)}."
        )
    if not ((confidences >= 0) & (confidences <= 1)).all():
        raise ValueError("confidences must lie in [0, 1]. If they are logits, apply the softmax.")


def _bin_numbers(confidences: Tensor, bin_edges: Tensor) -> Tensor:
    """Return the number of the bin into which each confidence falls."""
    # The edges are cast to the confidences' precision, since 0.6 in float32 and in float64 differ.
    dtype = working_dtype(confidences)
    inner_edges = bin_edges[1:-1].to(dtype)
    return torch.bucketize(confidences.to(dtype), inner_edges, right=True)
