"""`Region` explains why a segmenter gives a region its class."""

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
    """This task returns each class's mean score over a region of an image or a volume.

    The scores are the segmenter's logits or probabilities. As for a classifier, the explainer's
    `output` argument says which. A segmenter with a single channel stands for two classes, with the
    probabilities 1 - p and p, so `target=1` explains the thing that it segments.

    Args:
        segmenter: A model or a function that returns (B, classes, H, W) at any resolution: as a
            tensor, as torchvision's `{"out": ...}` or as Hugging Face's `logits`.
        mask: The region as booleans, (H, W) or (D, H, W). It has the size of the images, or that of
            the segmenter's output.

    Examples:
        >>> attribution = MHE(Region(segmenter, mask)).attribute(image, target=15)
    """

    output_kind = "auto"
    mask: Tensor

    def __init__(self, segmenter: Callable[..., Any], mask: Any) -> None:
        super().__init__(segmenter)
        mask = torch.as_tensor(mask)
        is_binary = ((mask == 0) | (mask == 1)).all()
        if not is_binary:
            raise ValueError("mask must be boolean. For a map of labels, pass labels == c.")
        if not mask.any():
            raise ValueError("The mask is empty, so there is no region to explain.")
        # Autograd refuses tensors that were made in inference mode.
        with torch.inference_mode(False):
            self.register_buffer("mask", mask.bool().clone())

    def forward(self, images: Tensor) -> Tensor:
        """Return each class's mean score over the region, (B, classes)."""
        output = self.model(images)
        torchvision_scores = field_of(output, "out")
        scores = unwrap(output if torchvision_scores is None else torchvision_scores)

        mask_size = self._checked_mask_size(scores, images)
        mask = self.mask.reshape(1, *mask_size).to(scores.device, working_dtype(scores))
        # Each cell of the output is weighted by the share of it that lies in the region.
        matrices = [
            _area_matrix(n_pixels, n_cells)
            for n_pixels, n_cells in zip(mask_size, scores.shape[2:], strict=True)
        ]
        weights = along_axes(mask, matrices)
        return (scores * weights).flatten(2).sum(2) / weights.sum()

    def _checked_mask_size(self, scores: Tensor, images: Tensor) -> torch.Size:
        """Return the mask's size without any leading axes of length 1, or raise if it is wrong."""
        output_size = scores.shape[2:]
        n_axes = len(output_size)
        has_enough_axes = 0 < n_axes <= self.mask.ndim
        holds_several_masks = self.mask.shape[:-n_axes].numel() > 1
        if not has_enough_axes or holds_several_masks:
            raise ValueError(
                f"The segmenter returns shape {tuple(scores.shape)}, and the mask has the shape "
                f"{tuple(self.mask.shape)}. They must be (B, classes, H, W) and (H, W), or both "
                "have a depth."
            )
        mask_size = self.mask.shape[-n_axes:]
        image_size = images.shape[-n_axes:]
        if mask_size not in (output_size, image_size):
            raise ValueError(
                f"The mask has the shape {tuple(mask_size)}, but the images have the size "
                f"{tuple(images.shape[2:])}. Make it in their frame, with the rows first, and take "
                "it through the same resize and crop."
            )
        return mask_size

    def _column_name(self, column: int) -> str:
        # A Hugging Face model has its classes' names in its configuration.
        config = getattr(self.model, "config", None)
        class_names = getattr(config, "id2label", {})
        return class_names.get(column, f"class {column}")

    def _photo_panel(self, photo: Tensor) -> Panel:
        return Panel(photo, "the region", region=self.mask)

    def _column_panel(self, photo: Tensor, column: int, row: Row) -> Panel:
        panel = super()._column_panel(photo, column, row)
        return replace(panel, region=self.mask)


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # The result is cached, and a later call may need gradients.
def _area_matrix(n_pixels: int, n_cells: int) -> Tensor:
    """Return the matrix, (cells, pixels), that resizes one axis by averaging over each cell.

    Averaging ensures that a small region does not vanish. `interpolate(mode="area")` does the same,
    but on Apple's GPU it works only if one size is a multiple of the other.
    """
    return adaptive_avg_pool1d(torch.eye(n_pixels), n_cells).T
