"""RISE (Petsiuk, Das and Saenko, BMVC 2018): random masks, weighted by the confidence."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from captum_common.arguments import Baselines, Call, Inputs, like_inputs
from captum_common.checks import check_flag, check_integer, check_positive
from captum_common.chunks import rows_per_pass
from captum_common.explainer import drop_in
from captum_common.maps import along_axes, min_max, over_channels
from captum_common.warnings import NoisyMapWarning

from ..base import BlackBoxExplainer
from ..cells import Grid, GridSize, choose_grid, linear_weights
from ..samplers.oracle import Oracle
from ..samples import Estimate, Samples
from ..sampling import plain_maps

EVEN_WEIGHTS = NoisyMapWarning(
    "The confidence hardly varies over the masks, so RISE's map is mostly noise. MHE reads the "
    "log-odds, which do not saturate."
)


class RiseCells(NamedTuple):
    """A mask is given by uniform numbers: one per cell, and then a shift per axis."""

    grid: Grid
    p: float

    def render(self, values: Tensor) -> Tensor:
        grid = self.grid
        cells = (values[:, : grid.n_cells] < self.p).reshape(-1, *grid.shape)
        shifts = values[:, grid.n_cells :].unbind(1)
        matrices = []
        for n_cells, n_pixels, shift in zip(grid.shape, grid.size, shifts, strict=True):
            cell = math.ceil(n_pixels / n_cells)
            pixels = torch.arange(n_pixels, device=shift.device) + (shift[:, None] * cell).floor()
            positions = ((pixels + 0.5) * n_cells / ((n_cells + 1) * cell) - 0.5).abs()
            mirrored = torch.minimum(positions, 2 * (n_cells - 1) - positions).clamp(min=0)
            matrices.append(linear_weights(mirrored, n_cells))
        return along_axes(cells.to(values), matrices)[:, None]


def random_masks(oracle: Oracle, cells: RiseCells, n_masks: int) -> list[Samples]:
    shape = n_masks, cells.grid.n_cells + len(cells.grid.shape)
    uniforms = torch.stack([torch.rand(shape, generator=g) for g in oracle.generators])
    return [Samples(cells, uniforms, oracle.ask(cells, uniforms))]


def weighted_masks(stages: Sequence[Samples], like: Tensor, scale: float | None) -> Estimate:
    """The sum of masks times confidences: times `scale`, or else in [0, 1]."""
    cells, uniforms, reading, *_ = stages[0]
    largest = float(reading.log_weight.max())  # the confidence of an unlikely class underflows
    weights, total = (reading.log_weight - largest).exp().to(like), torch.zeros(())
    for rows in torch.arange(len(weights)).split(rows_per_pass(like, None)):
        total = total + torch.tensordot(weights[rows], cells.render(uniforms[rows].to(like)), 1)
    return Estimate(
        min_max(total[None]) if scale is None else total[None] * math.exp(largest) * scale,
        doubts=(EVEN_WEIGHTS,) * bool(reading.log_weight.min() - largest > -0.01),
    )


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
        call = Call(
            inputs,
            baselines,
            target,
            additional_forward_args,
            internal_batch_size=internal_batch_size,
            perturbations_per_eval=perturbations_per_eval,
            seed=seed,
            show_progress=show_progress,
        )
        question = self._question(call)
        grid = choose_grid(grid_size, 7, question.images.shape[2:], question.axes)
        cells = RiseCells(grid, check_positive("p", p, maximum=1))
        check_integer("n_samples", n_samples, minimum=2)
        scale = None if check_flag("normalize", normalize) else 1 / (n_samples * p)
        sampler = partial(random_masks, cells=cells, n_masks=n_samples)
        estimator = partial(weighted_masks, like=question.baselines, scale=scale)
        maps = plain_maps(
            question, target, sampler, estimator, grid.size, self._run(call, n_samples)
        )
        return like_inputs(over_channels(maps, question.images), inputs, question.axes)
