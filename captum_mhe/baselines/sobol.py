"""Sobol attribution (Fel et al., NeurIPS 2021) gives each cell its share of the output variance.

It takes two sets of quasi-random soft masks, A and B. A cell's *total index* measures how much the
model's output changes when that cell alone is taken from B, and all the others from A.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.quasirandom import SobolEngine

from captum_common.arguments import RESOLUTIONS, Baselines, Call, Inputs, Resolution, Target
from captum_common.batch import Batch, like_inputs
from captum_common.checks import check_choice, check_integer
from captum_common.explainer import drop_in
from captum_common.features import Grid, GridSize, choose_grid

from ..black_box import BlackBoxExplainer
from ..samples import Estimate, Oracle, Samples

_DEFAULT_GRID_SIZE = 8
# The key is the number of spatial axes. PyTorch has cubic interpolation only for two.
_UPSAMPLING_MODES = {1: "linear", 2: "bicubic", 3: "trilinear"}
# This takes the place of a cell's number in a query that uses mask A as it is.
_NO_SWAP = -1


@dataclass(frozen=True, kw_only=True)
class SobolCall(Call):
    """This holds the arguments of one call of Sobol. `Sobol.attribute` describes them."""

    n_designs: int = 32
    grid_size: GridSize | None = None
    resolution: Resolution = "input"


class Sobol(BlackBoxExplainer):
    """This gives each cell of a grid its total Sobol index.

    The index has no sign, so a cell that speaks against the target gets a high one too.

    Examples:
        >>> attribution = Sobol(model).attribute(images, target=281)
    """

    display_name = "Sobol"

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Target = None,
        additional_forward_args: Any = None,
        *,
        n_designs: int = 32,
        grid_size: GridSize | None = None,
        perturbations_per_eval: int | None = None,
        internal_batch_size: int | None = None,
        resolution: Resolution = "input",
        seed: int | None = None,
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """Return a map of the input's shape. The arguments not listed here are those of `MHE`.

        As published, the method uses the model's raw output, usually the logit. It upsamples the
        indices bicubically, so the map can dip just below zero.

        Args:
            n_designs: The number of pairs of quasi-random masks, which must be a power of two. An
                example costs n_designs * (cells + 1) queries.
            grid_size: Cells per axis. The default is 8 for images, and 4 for volumes.
            resolution: "layer" gives (B, 1, *grid), with one index per cell.
            seed: Has no effect, since the masks come from a fixed sequence.
        """
        self._check_foreign(foreign)
        call = SobolCall(
            inputs,
            baselines,
            target,
            additional_forward_args,
            n_designs=n_designs,
            grid_size=grid_size,
            resolution=resolution,
            internal_batch_size=internal_batch_size,
            perturbations_per_eval=perturbations_per_eval,
            seed=0,  # With None, seeds would be drawn from the global generator for nothing.
            show_progress=show_progress,
        )
        question = self._question(call)
        batch = question.batch
        designs = _designs_for(call, batch)
        grid = designs.grid
        indices = self._plain_maps(
            question,
            call,
            sampler=partial(_ask_every_swap, designs=designs),
            estimator=_total_indices,
            budget=n_designs * (grid.count + 1),
            shape=grid.shape,
            reads_native=True,
        )
        if resolution == "layer":
            return like_inputs(batch.in_users_layout(indices), inputs)
        maps = interpolate(indices, grid.size, mode=_UPSAMPLING_MODES[len(grid.shape)])
        return like_inputs(grid.attribution(maps, batch), inputs)

    def _check_options(self, inputs: Tensor, options: Mapping[str, Any]) -> None:
        """Refuse options of `attribute` that do not suit such inputs, without calling the model."""
        call = SobolCall(inputs, **self._record_keywords(options, SobolCall))
        _designs_for(call, self._question(call).batch)


class Designs(NamedTuple):
    """A design is a pair of masks, A and B, which lie side by side in a row of `points`.

    `points` is (designs, 2 * cells). A row of the `masks` that `apply` takes holds two integers:
    the number of a design, and the number of the one cell that is taken from B instead of A.
    """

    grid: Grid
    points: Tensor

    def apply(self, masks: Tensor, batch: Batch) -> Tensor:
        designs, swapped_cells = masks.long().T
        masks_a, masks_b = self.points[designs].chunk(2, dim=1)
        is_swapped = torch.arange(self.grid.count, device=masks.device) == swapped_cells[:, None]
        cells = self.grid.compact_maps(torch.where(is_swapped, masks_b, masks_a))
        # As published, the cells are enlarged into sharp blocks.
        return batch.blend(interpolate(cells, self.grid.size, mode="nearest"))


def _designs_for(call: SobolCall, batch: Batch) -> Designs:
    """Check a call's options, and return the designs that it asks for."""
    grid = choose_grid(batch, call.grid_size, _DEFAULT_GRID_SIZE)
    check_choice("resolution", call.resolution, RESOLUTIONS)
    # The minimum is 4, since the sequence's first two points are the same in A and in B.
    if check_integer("n_designs", call.n_designs, minimum=4).bit_count() != 1:
        raise ValueError(f"n_designs must be a power of two, not {call.n_designs}.")
    points = SobolEngine(2 * grid.count).draw(call.n_designs, dtype=batch.dtype)
    return Designs(grid, points.to(batch.device))


def _ask_every_swap(oracle: Oracle, designs: Designs) -> list[Samples]:
    """Ask about every design's A as it is, and then with each cell swapped in turn."""
    swapped_cells = torch.arange(_NO_SWAP, designs.grid.count)
    cell_and_design = torch.cartesian_prod(swapped_cells, torch.arange(len(designs.points)))
    queries = cell_and_design.flip(1).expand(oracle.n_examples, -1, -1)
    return [Samples(designs.grid, queries, oracle.ask(designs, queries))]


def _total_indices(stages: Sequence[Samples]) -> Estimate:
    """Return Jansen's estimate for each cell: mean((f(A) - f(A swapped)) ** 2) / (2 * var f(A))."""
    (stage,) = stages
    # These are the raw outputs, (1 + cells, designs). Row 0 is for A with no cell swapped.
    scores = stage.reading.native.view(stage.features.count + 1, -1)
    unswapped_scores = scores[0]
    mean_square_change = (unswapped_scores - scores[1:]).square().mean(1)
    indices = mean_square_change / (2 * unswapped_scores.var()).clamp(min=1e-30)
    return Estimate(stage.features.compact_maps(indices))
