"""The CoIBA paper's difficulty-aware analysis: scores, grouped by the model's confidence."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from captum_common.checks import check_integer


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
