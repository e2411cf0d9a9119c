"""Sobol attribution (Fel et al., NeurIPS 2021): each cell's share of the output's variance."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.quasirandom import SobolEngine

from captum_common.arguments import Baselines, Call, Inputs, like_inputs
from captum_common.checks import check_choice, check_integer
from captum_common.explainer import drop_in
from captum_common.maps import over_channels

from ..base import BlackBoxExplainer
from ..cells import Grid, GridSize, choose_grid
from ..samplers.oracle import Oracle
from ..samples import Estimate, Samples
from ..sampling import plain_maps


class Designs(NamedTuple):
    """A mask is given by a point of the first design, and a cell taken from the second."""

    grid: Grid
    points: Tensor  # (n_designs, 2 * cells)

    def render(self, values: Tensor) -> Tensor:
        point, swapped = values.long().T
        first, second = self.points[point].chunk(2, dim=1)
        cells = torch.arange(self.grid.n_cells, device=values.device)
        masks = torch.where(cells == swapped[:, None], second, first)
        return interpolate(masks.view(-1, 1, *self.grid.shape), self.grid.size)


def swapped_cells(oracle: Oracle, designs: Designs) -> list[Samples]:
    """The first design itself, and then with each cell swapped in turn."""
    swaps, points = torch.arange(-1, designs.grid.n_cells), torch.arange(len(designs.points))
    masks = torch.cartesian_prod(swaps, points).flip(1).expand(len(oracle.generators), -1, -1)
    return [Samples(designs, masks, oracle.ask(designs, masks))]


def total_indices(stages: Sequence[Samples], grid: Grid) -> Estimate:
    """Jansen's estimator: how much the score varies when one cell alone is redrawn."""
    scores = stages[0].reading.native.view(grid.n_cells + 1, -1)
    indices = (scores[0] - scores[1:]).square().mean(1) / (2 * scores[0].var()).clamp(min=1e-30)
    return Estimate(indices.view(1, 1, *grid.shape))


class Sobol(BlackBoxExplainer):
    """Total Sobol indices of grid cells. They are unsigned: evidence against scores high too.

    Examples:
        >>> attribution = Sobol(model).attribute(images, target=281)
    """

    display_name = "Sobol"

    @drop_in
    def attribute(
        self,
        inputs: Inputs,
        baselines: Baselines = None,
        target: Any = None,
        additional_forward_args: Any = None,
        *,
        n_designs: int = 32,
        grid_size: GridSize | None = None,
        perturbations_per_eval: int | None = None,
        internal_batch_size: int | None = None,
        resolution: Literal["input", "layer"] = "input",
        seed: int | None = None,
        show_progress: bool = False,
        **foreign: Any,
    ) -> Inputs:
        """A map of the input's shape. The arguments not listed here are those of `MHE`.

        As published, it reads the model's own score, usually the logit, and upsamples bicubically,
        which can dip just below zero.

        Args:
            n_designs: A power of two. An example costs n_designs * (cells + 1) masks.
            grid_size: Cells per axis: 8 for images, 4 for volumes.
            resolution: "layer" gives (B, 1, *grid), with one index per cell.
            seed: Has no effect, since the design is a fixed sequence.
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
        grid = choose_grid(grid_size, 8, question.images.shape[2:], question.axes)
        # The sequence's first two points are the same in both designs, and so say nothing.
        if check_integer("n_designs", n_designs, minimum=4).bit_count() != 1:
            raise ValueError(f"n_designs must be a power of two, not {n_designs}.")

        points = SobolEngine(2 * grid.n_cells).draw(n_designs, dtype=question.dtype)
        sampler = partial(swapped_cells, designs=Designs(grid, points.to(question.images.device)))
        run = self._run(call, n_designs * (grid.n_cells + 1))._replace(seed=0)
        estimator = partial(total_indices, grid=grid)
        maps = plain_maps(question, target, sampler, estimator, grid.shape, run, reads="native")
        if check_choice("resolution", resolution, ("input", "layer")) == "input":
            mode = ("linear", "bicubic", "trilinear")[len(grid.shape) - 1]
            maps = over_channels(interpolate(maps, grid.size, mode=mode), question.images)
        return like_inputs(maps, inputs, question.axes)
