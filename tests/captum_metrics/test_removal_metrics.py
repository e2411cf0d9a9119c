"""Sensitivity-n and ROAD."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_grad_cam.metrics.road import NoisyLinearImputer
from scipy.stats import pearsonr
from torch.testing import assert_close
from toys import TinyViT, Wrapped, images, may_warn
from warned import CONSTANT_MAP

import captum_metrics as m
from captum_metrics._road import impute


class Recording:
    """A confidence that is linear in the pixels, and the images that it was asked about."""

    def __init__(self, shape):
        self.weights = 0.002 * images(1, shape, seed=5, dtype=torch.float64)
        self.seen = []

    def __call__(self, x):
        self.seen.extend(x.clone())
        p = 0.5 + (x * self.weights).flatten(1).sum(1)
        return torch.stack([1 - p, p], dim=1)


@pytest.mark.parametrize("shape", [(3, 6, 9), (2, 4, 3, 5)])
def test_sensitivity_n_of_a_linear_model(shape):
    model, x = Recording(shape), images(2, shape, dtype=torch.float64)
    exact = (x - 0.5) * model.weights
    assert_close(m.sensitivity_n(model, x, exact, 0.5, target=1), torch.ones(2, 8).double())
    assert_close(m.sensitivity_n(model, x, exact, 0.5, target=0), -torch.ones(2, 8).double())


def test_sensitivity_n_is_the_correlation_over_the_sets_that_the_model_saw():
    model, x = Recording((3, 6, 9)), images(1, (3, 6, 9), dtype=torch.float64)
    maps = images(1, (3, 6, 9), seed=2, dtype=torch.float64)
    found = m.sensitivity_n(model, x, maps, target=1, levels=[3, 20], n_sets=12)
    for level, n, seen in zip(
        found[0], (3, 20), torch.stack(model.seen[-24:]).split(12), strict=True
    ):
        assert ((seen == 0).sum((2, 3)) == n).all()
        drops = model(x)[:, 1] - model(seen)[:, 1]
        assert level == pytest.approx(pearsonr((maps * (seen == 0)).sum((1, 2, 3)), drops)[0])
    assert m.sensitivity_n_levels((10, 125), 4) == [1, 10, 100, 1000]


def test_sensitivity_n_survives_a_confidence_that_rounds_to_one():
    x = images(1, dtype=torch.float64)

    def certain(x):
        return 60 + 1e-4 * x.sum((1, 2, 3))

    assert m.sensitivity_n(certain, x, x, levels=[30], output="logits") > 0.999


def test_imputation_by_hand():
    image = torch.tensor([[[12.0, 6, 0], [0, 99, 0], [0, 0, 0]]])
    assert impute(image, image[0] == 99)[0, 1, 1] == pytest.approx(12 / 12 + 6 / 6)
    assert impute(image, image[0] == 12)[0, 0, 0] == pytest.approx((6 / 6 + 99 / 12) / (5 / 12))


@pytest.mark.parametrize("shape", [(9, 12), (6, 7, 8)])
def test_imputation_restores_a_ramp(shape):
    axes = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    ramp = sum((k + 1) * axis for k, axis in enumerate(axes))[None].double()
    hole = torch.zeros(shape, dtype=torch.bool)
    hole[(slice(1, -1),) * len(shape)] = True
    assert_close(impute(ramp * ~hole, hole), ramp, atol=2e-3, rtol=0)


@given(seed=st.integers(0, 99))
def test_imputation_agrees_with_grad_cams(seed):
    image, removed = images(1, (3, 9, 13), seed)[0], images(1, (9, 13), seed + 1)[0] > -0.5
    expected = NoisyLinearImputer(noise=0)(image, (~removed).float())
    assert_close(impute(image, removed).float(), expected)


def test_road_by_hand():
    def bright_spot(x):
        return torch.stack([x.new_full((len(x),), 2), 4 * x[:, 0, 2, 3]], dim=1)

    x, maps = torch.zeros(1, 1, 5, 8), torch.arange(40.0).view(1, 1, 5, 8)
    x[..., 2, 3] = 1  # the 21st of the 40 pixels by rank
    options = {"levels": [0.5, 0.525, 0.9], "noise": 0}
    assert m.road(bright_spot, x, maps, **options).tolist() == [[1, 0, 0]]
    assert m.road(bright_spot, x, maps, order="lerf", **options).tolist() == [[0, 1, 1]]
    assert m.road(bright_spot, x, maps, target=0, **options).tolist() == [[0, 1, 1]]
    confidences = m.road(bright_spot, x, maps, score="confidence", **options)
    assert_close(confidences, torch.tensor([[2.0, -2, -2]]).sigmoid())
    assert m.road(bright_spot, x, maps, target=0, output="sigmoid", **options).all()


def test_roads_noise_is_in_pixel_units_and_on_removed_pixels_only():
    model, x = Recording((3, 40, 40)), torch.ones(1, 3, 40, 40, dtype=torch.float64)
    maps = torch.arange(1600.0).view(1, 40, 40)
    m.road(model, x, maps, levels=[0.5], std=(1, 0.5, 0.1))
    assert (model.seen[-1][:, :20] == 1).all()
    assert np.allclose(model.seen[-1][:, 20:].std((1, 2)), [0.01, 0.02, 0.1], rtol=0.1)


def test_road_takes_signals_with_one_axis():
    model, x = Recording((2, 12)), images(2, (2, 12), dtype=torch.float64)
    scores = m.road(model, x, x, score="confidence", input_axes="BCT")
    one_row = x[:, :, None]
    expected = m.road(Recording((2, 1, 12)), one_row, one_row, score="confidence")
    assert_close(scores, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("metric", "options", "lowest"),
    [(m.sensitivity_n, {"n_sets": 5, "levels": [2, 50]}, -1), (m.road, {"score": "confidence"}, 0)],
)
@given(seed=st.integers(0, 99), chunk=st.integers(1, 9))
def test_range_scale_batch_and_chunks(metric, options, lowest, seed, chunk):
    x, maps = (images(2, shape, seed, torch.float64) for shape in ((3, 8, 8), (1, 4, 4)))
    model, state = Wrapped(TinyViT().double()), torch.get_rng_state()
    together = metric(model, x, maps, **options, max_examples_per_batch=chunk)
    assert max(model.batches) <= chunk
    assert ((together >= lowest) & (together <= 1)).all()
    assert_close(metric(model, x[1:], 100 * maps[1:], **options), together[1:])
    assert torch.equal(torch.get_rng_state(), state)


@may_warn(CONSTANT_MAP)
def test_meaningless_cases():
    model, x = TinyViT(), images()
    assert m.road(model, x, torch.ones_like(x)).isnan().all()
    assert m.sensitivity_n(model, x, torch.ones_like(x), n_sets=3).isnan().all()
    with pytest.warns(UserWarning, match="no set of pixels changed"):
        assert m.sensitivity_n(lambda x: torch.zeros(len(x), 3), x, x, n_sets=3).isnan().all()
    with pytest.raises(ValueError, match="nothing to impute from"):
        m.road(model, x, x, order="lerf", levels=[0])
    with pytest.raises(ValueError, match="fractions between 0 and 1"):
        m.road(model, x, x, levels=[10, 20])
    with pytest.raises(ValueError, match="from 1 to 255"):
        m.sensitivity_n(model, x, x, levels=[256])
