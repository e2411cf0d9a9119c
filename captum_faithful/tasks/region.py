"""Why a segmenter gives a region its class."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d

from captum_common.arguments import working_dtype
from captum_common.maps import along_axes
from captum_common.plotting import Panel, Row
from captum_common.score.outputs import field_of, unwrap

from .task import Task


class Region(Task):
    """Images or volumes in, each class's mean score over a region out.

    One channel stands for the two classes (1 - p, p) of its sigmoid, so its own is `target=1`.
    The scores are logits or probabilities, which an explainer's `output` treats as a classifier's.

    Args:
        segmenter: A model or a function that returns (B, classes, H, W) at any resolution: as a
            tensor, as torchvision's `{"out": ...}` or as Hugging Face's `logits`.
        mask: Boolean, (H, W) or (D, H, W), at the size of the images or of the segmenter's output.

    Examples:
        >>> attribution = MHE(Region(segmenter, mask)).attribute(image, target=15)
    """

    output_kind = "auto"
    mask: Tensor

    def __init__(self, segmenter: Callable[..., Any], mask: Any) -> None:
        super().__init__(segmenter)
        mask = torch.as_tensor(mask)
        if not ((mask == 0) | (mask == 1)).all():
            raise ValueError("mask must be boolean. For a map of labels, pass labels == c.")
        if not mask.any():
            raise ValueError("The mask is empty, so there is no region to explain.")
        with torch.inference_mode(False):
            self.register_buffer("mask", mask.bool().clone())

    def forward(self, images: Tensor) -> Tensor:
        raw = self.model(images)
        logits = unwrap(raw if (out := field_of(raw, "out")) is None else out)
        size = logits.shape[2:]
        if not 0 < len(size) <= self.mask.ndim or self.mask.shape[: -len(size)].numel() > 1:
            raise ValueError(
                f"The segmenter returns shape {tuple(logits.shape)}, and the mask has the shape "
                f"{tuple(self.mask.shape)}. They must be (B, classes, H, W) and (H, W), or both "
                "have a depth."
            )
        own_size = self.mask.shape[-len(size) :]
        if own_size not in (size, images.shape[-len(size) :]):
            raise ValueError(
                f"The mask has the shape {tuple(own_size)}, but the images have the size "
                f"{tuple(images.shape[2:])}. Make it in their frame, with the rows first, and take "
                "it through the same resize and crop."
            )
        mask = self.mask.reshape(1, *own_size).to(logits.device, working_dtype(logits))
        weights = along_axes(mask, [*map(_area_matrix, own_size, size)])
        return (logits * weights).flatten(2).sum(2) / weights.sum()

    def _name(self, column: int) -> str:
        classes = getattr(getattr(self.model, "config", None), "id2label", {})
        return classes.get(column, f"class {column}")

    def _opening(self, photo: Tensor) -> Panel:
        return Panel(photo, "the region", region=self.mask)

    def _panel(self, photo: Tensor, column: int, row: Row) -> Panel:
        return replace(super()._panel(photo, column, row), region=self.mask)


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # it is kept, and a later call may need gradients
def _area_matrix(n_pixels: int, n_cells: int) -> Tensor:
    """Return each pixel's share of each output cell, (cells, pixels), so that no region vanishes.

    It is `interpolate`'s mode "area", which Apple's GPU has only for planes whose sizes divide.
    """
    return adaptive_avg_pool1d(torch.eye(n_pixels), n_cells).T
