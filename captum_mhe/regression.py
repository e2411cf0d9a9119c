"""This module estimates each feature's effect on the target's log-odds, by ridge regression.

It learns from accepted and rejected masks alike. It sees the masks and the model's answers, but
never a pixel, so two photos with the same answers get the same map.

Masks that were drawn from the same distribution form a *cohort*. Within a cohort, masks differ by
chance, so a difference in the answers must be caused by the masks. Between cohorts, masks differ
because the sampler has steered them by its own earlier map, and comparing them would only reproduce
that map. So both the masks and the answers are taken relative to the mean of their cohort.

To estimate the error, the masks are also split into *folds*. A *replicate* is the map that some of
the folds give (see diagnostics.py). Replicate 0 is from all of them, and so is the map itself.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from captum_common.features import Features
from captum_common.maps import standardised

from .diagnostics import MOST_FOLDS, fold_weights
from .metropolis import State
from .presets import FastPreset, PaperPreset
from .samples import Estimate, Oracle, Samples
from .smoothness import Basis
from .tone import level_estimates

# Masks are projected this many at a time, to bound the memory.
_ROWS_AT_ONCE = 512


class ValueLearner:
    """This `Learner` of the guided sampler asks about binary masks, and regresses on them."""

    mask_dtype = torch.bool

    def __init__(self, features: Features, preset: FastPreset) -> None:
        self._preset = preset
        self._basis = Basis(features, preset.scales)
        self._design = DesignMatrix(self._basis, preset.n_samples)
        self._log_odds = torch.zeros(0)
        self._cohorts = torch.zeros(0)

    def targets_per_round(self, n_chains: int) -> int:
        """Return as many as leave each slot several masks, since only those are compared."""
        return max(n_chains // (2 * self._preset.regression.fewest_per_slot), 1)

    def ask(self, oracle: Oracle, positions: Tensor, margins: Tensor, columns: Tensor) -> State:
        masks = margins >= 0
        return State(positions, masks, oracle.ask(self._basis.features, masks))

    def learn(self, proposed: State, cohorts: Tensor, columns: Tensor) -> Tensor:
        constants = self._preset.regression
        self._design.add(proposed.mask, self._basis.features, cohorts)
        self._log_odds = torch.cat([self._log_odds, proposed.reading.log_odds], 1)
        self._cohorts = torch.cat([self._cohorts, cohorts])

        response = centred_response(self._log_odds, self._cohorts, constants.quiet_share)
        ridge = Ridge(self._design.rows)
        factor = ridge.factor(constants.guide_penalty)
        coefficients = ridge.solve(factor, response.to(proposed.mask.device))
        effects = self._basis.effects(coefficients.mT)
        if proposed.reading.two_sided:
            effects = effects.abs()
        return (constants.peak_damping * standardised(effects)).asinh()


def regression_maps(stages: Sequence[Samples], preset: FastPreset) -> list[Estimate]:
    """Return for each example a map of levels (see `tone.py`), from the model's values alone."""
    effect_maps = signed_effects(stages, preset)
    return level_estimates(effect_maps, preset, stages[-1].reading.two_sided, effect_maps[0])


def signed_effects(stages: Sequence[Samples], preset: FastPreset | PaperPreset) -> Tensor:
    """Return the effects as compact maps (see `Features`), one per replicate of `fold_weights`.

    The replicates' axis comes first. The examples' axis follows, if the samples have one.
    """
    constants = preset.regression
    basis = Basis(stages[-1].features.refined(constants.points_per_cell), preset.scales)
    cohorts = [cohorts_of(stage, number) for number, stage in enumerate(stages)]
    design = DesignMatrix(basis, most_rows=sum(map(len, cohorts)))
    for stage, stage_cohorts in zip(stages, cohorts, strict=True):
        if len(stage_cohorts) > 0:
            design.add(stage.masks, stage.features, stage_cohorts)
    rows = design.rows

    log_odds = torch.cat([stage.reading.log_odds for stage in stages], -1)[..., None]
    response = centred_response(log_odds, torch.cat(cohorts), constants.quiet_share).to(rows)
    ridge = Ridge(rows)
    penalty = constants.caution * ridge.likeliest_penalty(response, constants.penalties)
    factor = ridge.factor(penalty)
    coefficients = ridge.solve(factor, response)

    # To first order, what a fold adds to the coefficients is the solution for its own residuals.
    # So one factorisation gives every replicate.
    folds = torch.cat([folds_of_masks(stage) for stage in stages])
    is_in_fold = (folds[:, None] == torch.arange(MOST_FOLDS)).to(rows)
    residuals = response - rows @ coefficients
    fold_contributions = ridge.solve(factor, is_in_fold * residuals)  # (..., functions, folds)
    weights = fold_weights(MOST_FOLDS).to(rows)
    # A replicate changes a fold's weight from 1 to 0 if it omits the fold, and scales up the rest.
    change_of_weight = weights / weights.mean(1, keepdim=True) - 1
    replicates = coefficients.mT + change_of_weight @ fold_contributions.mT

    effects = basis.effects(replicates).movedim(-2, 0)
    maps = basis.features.compact_maps(effects.flatten(0, -2))
    return maps.unflatten(0, effects.shape[:-1])


def cohorts_of(stage: Samples, stage_number: int) -> Tensor:
    """Return the cohort of each mask. A stage that names none is a single cohort."""
    if stage.cohorts is None:
        return torch.full((stage.masks.shape[-2],), stage_number)
    return stage.cohorts


def folds_of_masks(stage: Samples) -> Tensor:
    """Return the fold of each mask: by its chain, or by its number if there are few chains.

    In the guided sampler, consecutive chains alternate between adding the guide and subtracting it.
    A fold takes them in pairs, so that it has both kinds.
    """
    has_example_axis = stage.masks.ndim == 3
    # In a batch, every example has the same chains.
    trace = stage.trace.select(0) if has_example_axis else stage.trace
    if trace.n_chains >= 2 * MOST_FOLDS:
        numbers = trace.chains[trace.fresh]
    else:
        numbers = torch.arange(stage.masks.shape[-2])
    return numbers // 2 % MOST_FOLDS


class DesignMatrix:
    """This holds a row for each mask: its projection on a basis, less the mean of its cohort.

    With many queries it takes most of the memory, so it is allocated once and filled in place.

    Attributes:
        rows: The rows so far, (..., masks, basis functions).
    """

    def __init__(self, basis: Basis, most_rows: int) -> None:
        self._basis = basis
        self._most_rows = most_rows
        self._storage = torch.zeros(0, 0)
        self.rows = self._storage

    def add(self, masks: Tensor, features: Features, cohorts: Tensor) -> None:
        """Append a row for each mask, (..., n, features). A cohort must come in a single call."""
        start = self.rows.shape[-2]
        if start == 0:
            first_row = self._basis.project(masks[..., :1, :].double(), features)
            shape = (*masks.shape[:-2], self._most_rows, first_row.shape[-1])
            self._storage = first_row.new_empty(shape)
        self.rows = self._storage[..., : start + len(cohorts), :]

        new_rows = self.rows[..., start:, :]
        chunks = [slice(row, row + _ROWS_AT_ONCE) for row in range(0, len(cohorts), _ROWS_AT_ONCE)]
        for chunk in chunks:
            new_rows[..., chunk, :] = self._basis.project(masks[..., chunk, :].double(), features)
        membership, means = _membership_and_means(new_rows, cohorts)
        for chunk in chunks:
            new_rows[..., chunk, :].sub_(membership[chunk] @ means)


def centred_response(log_odds: Tensor, cohorts: Tensor, quiet_share: float) -> Tensor:
    """Return the log-odds, (..., masks, targets), less the mean of their cohort, and rescaled.

    Each cohort is divided by the square root of its own spread, so that one whose answers vary
    widely does not drown the others.
    """
    centred = minus_cohort_means(log_odds, cohorts)
    overall_spread = centred.square().mean(-2, keepdim=True).sqrt().clamp(min=1e-150)
    cohort_spread = _cohort_means(centred.square(), cohorts).sqrt()
    return centred / overall_spread / (cohort_spread / overall_spread + quiet_share).sqrt()


def minus_cohort_means(values: Tensor, cohorts: Tensor) -> Tensor:
    """Return each row of values, (..., masks, k), less the mean of its cohort."""
    return values - _cohort_means(values, cohorts)


def _cohort_means(values: Tensor, cohorts: Tensor) -> Tensor:
    """Replace each row of values, (..., masks, k), by the mean of its cohort."""
    membership, means = _membership_and_means(values, cohorts)
    return membership @ means


def _membership_and_means(values: Tensor, cohorts: Tensor) -> tuple[Tensor, Tensor]:
    """Return which cohort each row is in, (masks, cohorts), and their means, (..., cohorts, k)."""
    distinct_cohorts = torch.from_numpy(np.unique(cohorts))
    members = (cohorts == distinct_cohorts[:, None]).to(values)
    means = (members / members.sum(1, keepdim=True)) @ values
    return members.T, means


class Ridge:
    """This solves ridge regressions on the rows X, (..., n, d). It knows nothing of masks.

    The coefficients are (X'X + penalty * I)^-1 X'y, which equals X'(XX' + penalty * I)^-1 y. The
    form with the smaller matrix is used, so time and memory are linear in n once n exceeds d. The
    methods multiply their `penalty` by the rows' mean squared norm, so that it stands for the ratio
    of noise to signal in one row.
    """

    def __init__(self, rows: Tensor) -> None:
        self._rows = rows
        self._n_rows, n_columns = rows.shape[-2:]
        self._is_wide = self._n_rows <= n_columns
        self._gram = rows @ rows.mT if self._is_wide else rows.mT @ rows
        sum_of_squares = self._gram.diagonal(dim1=-2, dim2=-1).sum(-1)
        self._mean_square = (sum_of_squares / self._n_rows).clamp(min=1e-30)

    def factor(self, penalty: Tensor | float) -> Tensor:
        """Return the Cholesky factor of the penalised system, for `solve`."""
        system = self._gram.clone()
        system.diagonal(dim1=-2, dim2=-1).add_((penalty * self._mean_square)[..., None])
        # Unlike `cholesky`, this does not make the CPU wait for the device.
        return torch.linalg.cholesky_ex(system).L

    def solve(self, factor: Tensor, responses: Tensor) -> Tensor:
        """Return the coefficients, (..., d, k), for responses of the shape (..., n, k)."""
        if self._is_wide:
            return self._rows.mT @ torch.cholesky_solve(responses, factor)
        return torch.cholesky_solve(self._rows.mT @ responses, factor)

    def likeliest_penalty(
        self, response: Tensor, penalties: Sequence[float], n_fitted: int = 0
    ) -> Tensor:
        """Return the penalty under which a response, (..., n, 1), has the highest likelihood.

        With the noise level at its best value, minus twice the log marginal likelihood is
        n * log(y'r) + log det(I + XX' / penalty), up to a constant. Here r is the residual.
        `n_fitted` is taken off n, for the means that were removed from the response.
        """
        costs = []
        for penalty in penalties:
            factor = self.factor(penalty)
            residuals = response - self._rows @ self.solve(factor, response)
            misfit = (response * residuals).sum((-2, -1)).clamp(min=1e-300)
            pivots = factor.diagonal(dim1=-2, dim2=-1).square()
            log_determinant = (pivots / (penalty * self._mean_square)[..., None]).log().sum(-1)
            costs.append((self._n_rows - n_fitted) * misfit.log() + log_determinant)
        return response.new_tensor(penalties)[torch.stack(costs).argmin(0)]
