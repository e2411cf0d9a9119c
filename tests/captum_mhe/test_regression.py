"""The regression and its prior, against the textbook's formulas."""

import pytest
import torch
from torch.testing import assert_close

from captum_common.features import Grid
from captum_mhe.regression import Ridge
from captum_mhe.smoothness import Basis, smooth_noise


@pytest.mark.parametrize("n", [10, 60])  # fewer rows than features, and more
def test_the_solution_and_the_likeliest_penalty(n):
    features = torch.randn(4, n, 20, dtype=torch.float64)
    noise = torch.tensor([0.3, 2.0, 6.0, 30.0]).view(4, 1, 1) * torch.randn(4, n, 1)
    response = features @ torch.randn(4, 20, 1, dtype=torch.float64) + noise
    ridge, penalties = Ridge(features), (0.01, 0.3, 2.0, 50.0)
    found = ridge.solve(ridge.factor(0.3), response), ridge.likeliest_penalty(response, penalties)
    for x, y, coefficients, likeliest in zip(features, response, *found, strict=True):
        unit = x.square().sum(1).mean()
        assert_close(coefficients, (x.T @ x + 0.3 * unit * torch.eye(20)).inverse() @ x.T @ y)
        covariances = [x @ x.T + penalty * unit * torch.eye(n) for penalty in penalties]
        costs = [n * (y.T @ c.inverse() @ y).log() + c.logdet() for c in covariances]
        assert likeliest == penalties[torch.tensor(costs).argmin()]


def test_no_place_is_preferred_by_the_prior_or_by_the_masks():
    lattice = Grid((8, 6), (64, 64)).refined(4)
    basis = Basis(lattice, ((0.36, 1.0), (2.0, 0.2)))
    features = basis.project(torch.eye(lattice.count, dtype=torch.float64), lattice)
    assert_close(features.square().sum(1), torch.full((32 * 24,), 1.2, dtype=torch.float64))
    assert_close(basis.effects(torch.eye(features.shape[1], dtype=torch.float64)), features.T)
    noise = smooth_noise(torch.eye(lattice.count, dtype=torch.float64), lattice, 0.56)
    assert (noise.square().sum(0) - 1).abs().max() < 1e-6
