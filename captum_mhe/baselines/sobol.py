"""Sobol attribution (Fel et al., NeurIPS 2021): each cell's share of the output's variance."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torch.quasirandom import SobolEngine
from tqdm.auto import tqdm

from captum_common.arguments import Baselines, Inputs, like_inputs
from captum_common.checks import check_integer
from captum_common.classifier import Classifier
from captum_common.explainer import drop_in
from captum_common.maps import over_channels

from ..base import BlackBoxExplainer
from ..layouts import Grid, GridSize, choose_grid
from .designs import Score, map_each


def total_indices(score: Score, grid: Grid, n_designs: int, model: Classifier) -> Tensor:
    """Jansen's estimator, (cells,): how much the score varies when one cell alone is redrawn."""
    points = SobolEngine(2 * grid.n_cells).draw(n_designs, dtype=model.dtype)
    first, second = points.to(model.images.device).chunk(2, dim=1)
    cells = torch.arange(grid.n_cells, device=first.device)
    scores = torch.empty((grid.n_cells + 1) * n_designs, dtype=torch.float64)
    for rows in torch.arange(len(scores)).split(model.batch_size):
        # The first block of rows is the first design itself; block i + 1 has cell i swapped.
        point, swapped = rows % n_designs, (rows // n_designs - 1).to(first.device)
        values = torch.where(cells == swapped[:, None], second[point], first[point])
        scores[rows] = score(interpolate(values.view(-1, 1, *grid.shape), grid.size))
    plain, altered = scores[:n_designs], scores[n_designs:].view(-1, n_designs)
    return (plain - altered).square().mean(1) / (2 * plain.var()).clamp(min=1e-30)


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
            seed: Has no effect, since the design is a fixed sequence.
        """
        self._check_foreign(foreign)
        limits = (internal_batch_size, perturbations_per_eval)
        model = self._bind(inputs, baselines, additional_forward_args, *limits)
        grid = choose_grid(grid_size, 8, model.images.shape[2:])
        # The sequence's first two points are the same in both designs, and so say nothing.
        if check_integer("n_designs", n_designs, minimum=4).bit_count() != 1:
            raise ValueError(f"n_designs must be a power of two, not {n_designs}.")

        def estimate(example: int, score: Score) -> Tensor:
            indices = total_indices(score, grid, n_designs, model).view(1, 1, *grid.shape)
            mode = "bicubic" if len(grid.shape) == 2 else "trilinear"
            return interpolate(indices, grid.size, mode=mode, align_corners=False)

        total = n_designs * (grid.n_cells + 1) * len(model.images)
        bar = tqdm(total=total, desc="Sobol", disable=not show_progress)
        maps = map_each(model, target, estimate, bar, raw_scores=True)
        return like_inputs(over_channels(maps, model.images), inputs)
