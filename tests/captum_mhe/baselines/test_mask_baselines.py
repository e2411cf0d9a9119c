"""RISE and Sobol against naive transcriptions of their definitions."""

import math

import numpy as np
import pytest
import torch
from scipy.stats import qmc
from skimage.transform import resize
from torch.nn.functional import interpolate
from torch.testing import assert_close
from toys import NEUTRAL, OPPOSITION, SUPPORT, Planted, TinyViT, images

from captum_common.seeding import make_generator
from captum_mhe.baselines import RISE, Sobol


@torch.no_grad()
def test_rise_is_the_published_sum():
    model, x = TinyViT().double(), images(1, (3, 17, 22), dtype=torch.float64)
    s, p, n = 4, 0.4, 30
    cell = [math.ceil(side / s) for side in (17, 22)]
    total = torch.zeros(17, 22, dtype=torch.float64)
    for uniforms in torch.rand(n, s * s + 2, generator=make_generator(3)):
        grid = (uniforms[:-2] < p).view(s, s).double().numpy()
        large = resize(grid, [(s + 1) * c for c in cell], order=1, mode="reflect")
        top, left = (int(u * c) for u, c in zip(uniforms[-2:], cell, strict=True))
        mask = torch.from_numpy(large[top : top + 17, left : left + 22])
        total += model(x * mask).softmax(1)[0, 2] * mask
    options = {"n_samples": n, "grid_size": s, "p": p, "seed": 3, "internal_batch_size": 7}
    ours = RISE(model).attribute(x, target=2, normalize=False, **options)
    assert_close(ours[0, 1], total / (n * p), rtol=1e-5, atol=1e-7)


@torch.no_grad()
def test_sobol_is_jansens_estimator_on_the_logit():
    model, x = TinyViT().double(), images(1, dtype=torch.float64)
    first, second = np.hsplit(qmc.Sobol(8, scramble=False).random(8), 2)

    def f(design):
        masks = torch.from_numpy(np.kron(design.reshape(-1, 1, 2, 2), np.ones((8, 8))))
        return model(x * masks)[:, 1]

    indices = []
    for cell in range(4):
        mixed = first.copy()
        mixed[:, cell] = second[:, cell]
        indices.append((f(first) - f(mixed)).square().sum() / (2 * 8 * f(first).var()))
    expected = interpolate(torch.stack(indices).view(1, 1, 2, 2), 16, mode="bicubic")
    ours = Sobol(model).attribute(x, target=1, n_designs=8, grid_size=2, internal_batch_size=3)
    assert_close(ours[:, :1], expected)


def test_rise_ranks_opposition_last_and_sobol_high():
    x = torch.ones(1, 3, 32, 32)
    rise = RISE(Planted()).attribute(x, seed=0)
    assert rise[SUPPORT].mean() > rise[NEUTRAL].mean() > rise[OPPOSITION].mean()
    sobol = Sobol(Planted()).attribute(x)
    assert sobol[SUPPORT].mean() > sobol[OPPOSITION].mean() > 10 * sobol[NEUTRAL].abs().mean()


@pytest.mark.parametrize("kind", [RISE, Sobol])
def test_volumes(kind):
    corner = (..., slice(0, 4), slice(6, 12), slice(0, 8))
    result = kind(lambda x: 7 * x[corner].mean((1, 2, 3, 4)) - 4).attribute(
        torch.ones(1, 1, 8, 12, 16), seed=0
    )
    assert result[corner].mean() > 2 * result[..., 5:, :, :].mean()
