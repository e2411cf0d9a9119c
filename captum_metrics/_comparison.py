"""Maps that never ask the model. A method that does not beat them has explained nothing.

The CoIBA paper's difficulty-aware analysis: scores, grouped by the model's confidence.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from captum_common.arguments import working_dtype
from captum_common.batch import Axes, check_axes, image_batch, in_users_layout
from captum_common.checks import check_integer
from captum_common.maps import min_max, smoothed

_CENTRE_WIDTH, _EDGE_BLUR = 0.25, 0.04  # of each side


def centre(inputs: Any, *, input_axes: Axes = None) -> Tensor:
    """A Gaussian blob in the middle, where photographers put things, (B, 1, H, W)."""
    images = image_batch(inputs, check_axes(input_axes))
    axes = [(torch.arange(n) + 0.5) / n - 0.5 for n in images.shape[2:]]
    squares = torch.stack(torch.meshgrid(*axes, indexing="ij")).square().sum(0)
    blob = (-0.5 * squares / _CENTRE_WIDTH**2).exp().to(images.device)
    return in_users_layout(_ones(images) * blob, check_axes(input_axes))


def edges(inputs: Any, *, input_axes: Axes = None) -> Tensor:
    """The image's own smoothed gradient, in [0, 1], (B, 1, H, W). Objects tend to have detail."""
    images = image_batch(inputs, check_axes(input_axes))
    axes = [axis for axis in range(2, images.ndim) if images.shape[axis] > 1]
    slopes = torch.cat(torch.gradient(images.to(working_dtype(images)), dim=axes), 1)
    detail = smoothed(slopes.norm(dim=1, keepdim=True), _EDGE_BLUR)
    return in_users_layout(min_max(detail), check_axes(input_axes))


def everything(inputs: Any, *, input_axes: Axes = None) -> Tensor:
    """Ones, but for a zero in the first corner, (B, 1, H, W). It wins `dis` and `pnn` for free."""
    maps = _ones(image_batch(inputs, check_axes(input_axes)))
    maps.flatten(1)[:, 0] = 0
    return in_users_layout(maps, check_axes(input_axes))


def _ones(images: Tensor) -> Tensor:
    return images.new_ones(len(images), 1, *images.shape[2:], dtype=working_dtype(images))


class ConfidenceGroups(NamedTuple):
    """Scores in equal bins of confidence. A bin holds its lower edge, and the last holds 1 too."""

    edges: Tensor
    """(bins + 1,), from 0 to 1."""
    counts: Tensor
    """(bins,): the scores in each bin that are not NaN."""
    means: Tensor
    """(bins,). NaN for an empty bin."""
    standard_errors: Tensor
    """(bins,). NaN for fewer than two scores."""


def group_by_confidence(scores: Any, confidences: Any, *, n_bins: int = 5) -> ConfidenceGroups:
    """The mean of any per-example score in each bin of the clean confidence f(x).

    Examples:
        >>> gain = insertion(model, images, maps) - deletion(model, images, maps)
        >>> group_by_confidence(gain, model(images).softmax(1).amax(1)).means
    """
    scores, confidences = (torch.as_tensor(v).detach().cpu() for v in (scores, confidences))
    if scores.ndim != 1 or scores.shape != confidences.shape:
        raise ValueError(
            f"scores and confidences must both be (B,), not {tuple(scores.shape)} and "
            f"{tuple(confidences.shape)}."
        )
    if not ((confidences >= 0) & (confidences <= 1)).all():
        raise ValueError("confidences must lie in [0, 1]. If they are logits, apply the softmax.")
    edges = torch.arange(check_integer("n_bins", n_bins) + 1).double() / n_bins
    kind = torch.promote_types(confidences.dtype, torch.float32)
    bins = torch.bucketize(confidences.to(kind).contiguous(), edges[1:-1].to(kind), right=True)
    bins, scores = bins[~scores.isnan()], scores[~scores.isnan()].double()
    counts = bins.bincount(minlength=n_bins)
    means = bins.bincount(scores, n_bins) / counts
    variances = bins.bincount((scores - means[bins]) ** 2, n_bins) / (counts - 1).clamp(min=0)
    return ConfidenceGroups(edges, counts, means, (variances / counts).sqrt())
