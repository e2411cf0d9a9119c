"""RISE (Petsiuk, Das and Saenko, BMVC 2018) sums random masks, weighted by the confidence."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from captum_common.arguments import Baselines, Call, Inputs, Target
from captum_common.batch import Batch, like_inputs
from captum_common.checks import check_flag, check_integer, check_positive
from captum_common.explainer import drop_in
from captum_common.features import Grid, GridSize, choose_grid
from captum_common.maps import along_axes, min_max
from captum_common.runner import default_rows_per_pass
from captum_common.warnings import NoisyMapWarning

from ..black_box import BlackBoxExplainer
from ..samples import Estimate, Oracle, Samples

_DEFAULT_GRID_SIZE = 7
# The weights count as even if their logarithms differ by less than this, which is about 1%.
_EVEN_LOG_WEIGHT_RANGE = 0.01
_EVEN_WEIGHTS = NoisyMapWarning(
    "The confidence hardly varies over the masks, so RISE's map is mostly noise. MHE reads the "
    "log-odds, which do not saturate."
)


@dataclass(frozen=True, kw_only=True)
class RISECall(Call):
    """This holds the arguments of one call of RISE. `RISE.attribute` describes them."""

    n_samples: int = 4000
    grid_size: GridSize | None = None
    p: float = 0.5
    normalize: bool = True


class RISE(BlackBoxExplainer):
    """Randomized Input Sampling for Explanation finds the evidence for a class from outputs.

    Examples:
        >>> attribution = RISE(model).attribute(images, target=281)
    """

    display_name = "RISE"

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Target = None,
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
        """Return a map of the input's shape. The arguments not listed here are those of `MHE`.

        Args:
            n_samples: Masks per example. The passes on the clean image come on top of these.
            grid_size: Cells per axis. The default is 7 for images, and 4 for volumes.
            p: The probability that a cell is kept.
            normalize: Scale each map to [0, 1]. The published sum varies so little about its mean
                that Captum's visualisation draws it flat.
        """
        self._check_foreign(foreign)
        call = RISECall(
            inputs,
            baselines,
            target,
            additional_forward_args,
            n_samples=n_samples,
            grid_size=grid_size,
            p=p,
            normalize=normalize,
            internal_batch_size=internal_batch_size,
            perturbations_per_eval=perturbations_per_eval,
            seed=seed,
            show_progress=show_progress,
        )
        question = self._question(call)
        masking = _masking_for(call, question.batch)
        grid = masking.grid
        sampler = partial(_ask_random_masks, masking=masking, n_masks=n_samples)
        estimator = partial(
            _sum_weighted_masks, masking=masking, batch=question.batch, normalize=normalize
        )
        maps = self._plain_maps(
            question, call, sampler, estimator, budget=n_samples, shape=grid.size
        )
        return like_inputs(grid.attribution(maps, question.batch), inputs)

    def _check_options(self, inputs: Tensor, options: Mapping[str, Any]) -> None:
        """Refuse options of `attribute` that do not suit such inputs, without calling the model."""
        call = RISECall(inputs, **self._record_keywords(options, RISECall))
        _masking_for(call, self._question(call).batch)


class ShiftedMasks(NamedTuple):
    """RISE upsamples a random grid to the input's size plus one cell, and crops it at random.

    A mask is stored as a row of uniform numbers in [0, 1). First comes one for each cell, which
    decides whether the cell is kept. Then comes one for each axis, which shifts the crop.
    """

    grid: Grid
    keep_chance: float

    def render(self, uniforms: Tensor) -> Tensor:
        """Return the full-size masks, (n, 1, *size), that these rows of numbers stand for."""
        grid = self.grid
        cells = (uniforms[:, : grid.count] < self.keep_chance).reshape(-1, *grid.shape)
        shifts_by_axis = uniforms[:, grid.count :].unbind(1)
        matrices = [
            _shifted_interpolation(n_cells, n_pixels, shifts)
            for n_cells, n_pixels, shifts in zip(grid.shape, grid.size, shifts_by_axis, strict=True)
        ]
        return along_axes(cells.to(uniforms), matrices)[:, None]

    def apply(self, masks: Tensor, batch: Batch) -> Tensor:
        return batch.blend(self.render(masks))


def _masking_for(call: RISECall, batch: Batch) -> ShiftedMasks:
    """Check a call's options, and return the masks that it asks for."""
    grid = choose_grid(batch, call.grid_size, _DEFAULT_GRID_SIZE)
    keep_chance = check_positive("p", call.p, maximum=1)
    check_integer("n_samples", call.n_samples, minimum=2)
    check_flag("normalize", call.normalize)
    return ShiftedMasks(grid, keep_chance)


def _shifted_interpolation(n_cells: int, n_pixels: int, shifts: Tensor) -> Tensor:
    """Return each cell's weight in each pixel along one axis, (masks, pixels, cells).

    `shifts`, (masks,), holds the offset of each mask's crop, as a fraction of a cell's width.
    """
    cell_width = math.ceil(n_pixels / n_cells)
    enlarged_width = (n_cells + 1) * cell_width
    pixels = torch.arange(n_pixels, device=shifts.device) + (shifts[:, None] * cell_width).floor()
    # A position is measured in cells, and is an integer at a cell's centre. Beyond the outermost
    # centres the grid is mirrored, as in the authors' code.
    positions = ((pixels + 0.5) * n_cells / enlarged_width - 0.5).abs()
    positions = torch.minimum(positions, 2 * (n_cells - 1) - positions).clamp(min=0)
    distances = (positions[..., None] - torch.arange(n_cells, device=shifts.device)).abs()
    return (1 - distances).clamp(min=0)


def _ask_random_masks(oracle: Oracle, masking: ShiftedMasks, n_masks: int) -> list[Samples]:
    grid = masking.grid
    shape = (n_masks, grid.count + len(grid.shape))
    uniforms = torch.stack([torch.rand(shape, generator=each) for each in oracle.generators])
    return [Samples(grid, uniforms, oracle.ask(masking, uniforms))]


def _sum_weighted_masks(
    stages: Sequence[Samples], masking: ShiftedMasks, batch: Batch, normalize: bool
) -> Estimate:
    """Return one example's map, sum(confidence * mask) / (n * p), or that scaled to [0, 1]."""
    (stage,) = stages
    # The weights are relative to the largest, since the confidence of an unlikely class underflows.
    log_weights = stage.reading.log_weight
    largest_log_weight = float(log_weights.max())
    weights = (log_weights - largest_log_weight).exp().to(batch.device, batch.dtype)

    total = torch.zeros(())
    for rows in torch.arange(len(weights)).split(default_rows_per_pass(batch.inputs)):
        masks = masking.render(stage.masks[rows].to(weights))
        total = total + torch.tensordot(weights[rows], masks, 1)

    are_weights_even = largest_log_weight - log_weights.min() < _EVEN_LOG_WEIGHT_RANGE
    doubts = (_EVEN_WEIGHTS,) if are_weights_even else ()
    if normalize:
        return Estimate(min_max(total[None]), doubts=doubts)
    scale = math.exp(largest_log_weight) / (len(weights) * masking.keep_chance)
    return Estimate(total[None] * scale, doubts=doubts)
