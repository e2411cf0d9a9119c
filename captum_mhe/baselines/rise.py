"""RISE (Petsiuk, Das and Saenko, BMVC 2018): random masks, weighted by the confidence."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from tqdm.auto import tqdm

from captum_common.arguments import Baselines, Inputs, like_inputs
from captum_common.checks import check_flag, check_integer, check_positive
from captum_common.explainer import drop_in
from captum_common.maps import along_axes, min_max, over_channels, per_map
from captum_common.seeding import example_seeds, make_generator

from ..base import BlackBoxExplainer
from ..layouts import Grid, GridSize, choose_grid, linear_weights
from .designs import Score, map_each


def rise_masks(grid: Grid, uniforms: Tensor, p: float, dtype: torch.dtype) -> Tensor:
    """Masks (n, 1, *size) from uniform numbers (n, cells + axes): the cells, then the shifts."""
    cells = (uniforms[:, : grid.n_cells] < p).reshape(-1, *grid.shape)
    shifts = uniforms[:, grid.n_cells :].unbind(1)
    matrices = []
    for n_cells, n_pixels, shift in zip(grid.shape, grid.size, shifts, strict=True):
        cell = math.ceil(n_pixels / n_cells)
        pixels = torch.arange(n_pixels, device=shift.device) + (shift[:, None] * cell).floor()
        positions = ((pixels + 0.5) * n_cells / ((n_cells + 1) * cell) - 0.5).abs()
        mirrored = torch.minimum(positions, 2 * (n_cells - 1) - positions).clamp(min=0)
        matrices.append(linear_weights(mirrored, n_cells))
    return along_axes(cells.to(dtype), matrices)[:, None]


def weighted_masks(
    score: Score, draw: Callable[[int], Tensor], n_masks: int, batch_size: int
) -> tuple[Tensor, float]:
    """The sum of masks times confidences, as a map and the log of a factor that it lacks.

    The factor is kept apart because the confidence of an unlikely class underflows.
    """
    total, log_scale = torch.zeros(()), -math.inf
    for start in range(0, n_masks, batch_size):
        masks = draw(min(batch_size, n_masks - start))
        log_confidence = logsigmoid(score(masks))
        largest = max(log_scale, float(log_confidence.max()))
        weights = per_map((log_confidence - largest).exp().to(masks), masks)
        total = total * math.exp(log_scale - largest) + (weights * masks).sum(0, keepdim=True)
        log_scale = largest
    return total, log_scale


class RISE(BlackBoxExplainer):
    """Randomized Input Sampling for Explanation: evidence for a class, from outputs alone.

    Examples:
        >>> attribution = RISE(model).attribute(images, target=281)
    """

    display_name = "RISE"

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Any = None,
        additional_forward_args: Any = None,
        *,
        n_samples: int = 4000,
        grid_size: GridSize | None = None,
        p: float = 0.5,
        normalize: bool = True,
        perturbations_per_eval: int | None = None,
        internal_batch_size: int | None = None,
        seed: int | None = None,
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """A map of the input's shape. The arguments not listed here are those of `MHE`.

        Args:
            n_samples: Masks per example. The clean image is evaluated besides.
            grid_size: Cells per axis: 7 for images, 4 for volumes.
            p: The probability that a cell is kept.
            normalize: Scale each map to [0, 1]. The published sum varies so little about its mean
                that Captum's visualisation draws it flat.
        """
        self._check_foreign(foreign)
        limits = (internal_batch_size, perturbations_per_eval)
        model = self._bind(inputs, baselines, additional_forward_args, *limits)
        images = model.images
        grid = choose_grid(grid_size, 7, images.shape[2:])
        check_integer("n_samples", n_samples, minimum=2)
        check_flag("normalize", normalize)
        check_positive("p", p, maximum=1)
        seeds = example_seeds(seed, len(images))

        def estimate(example: int, score: Score) -> Tensor:
            generator = make_generator(seeds[example])

            def draw(n: int) -> Tensor:
                uniforms = torch.rand(n, grid.n_cells + len(grid.shape), generator=generator)
                return rise_masks(grid, uniforms.to(images.device), p, model.dtype)

            total, log_scale = weighted_masks(score, draw, n_samples, model.batch_size)
            return min_max(total) if normalize else total * math.exp(log_scale) / (n_samples * p)

        bar = tqdm(total=n_samples * len(images), desc="RISE", disable=not show_progress)
        return like_inputs(over_channels(map_each(model, target, estimate, bar), images), inputs)
