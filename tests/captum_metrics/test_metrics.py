"""Metrics on toy models whose scores can be worked out by hand."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from torch.nn.functional import conv2d, interpolate
from torch.testing import assert_close
from torchvision.transforms.functional import gaussian_blur
from toys import TinyViT, Wrapped, caught, count, images, may_warn, snapshot
from warned import BASELINE_SUFFICES, CONSTANT_MAP, TRAINING_MODE

import captum_metrics as m

# The confidence is 0.1 plus a weighted sum of four pixels, one of which speaks against.
WEIGHTS = torch.tensor([0.5, 0.3, -0.2, 0.1])
X = torch.ones(1, 1, 2, 2)
S = torch.tensor([1.0, 0.6, 0.3, 0.0]).view(1, 1, 2, 2)


def linear(x):
    p = 0.1 + x.flatten(1) @ WEIGHTS
    return torch.stack([1 - p, p], dim=1).clamp(0, 1)


def value(scores):
    return pytest.approx(float(scores), abs=1e-6)


def test_confidence_metrics_by_hand():
    # f(x) = 0.8, and f(x * S) = 0.1 + 0.5 + 0.18 - 0.06 = 0.72
    assert value(m.dis(linear, X, S)) == 0.08
    assert value(m.area(S)) == 0.475
    assert value(m.average_drop(linear, X, S)) == 0.1
    assert value(m.average_increase(linear, X, S)) == 0
    assert value(m.average_drop(linear, X, S, target=0)) == 0
    assert value(m.average_increase(linear, X, S, target=0)) == 1
    assert value(m.dis(linear, X, S, 0.5)) == 0.04


def test_pnn_by_hand():
    soft = torch.tensor([1.0, 0.5, 0.1, 0.0]).view(1, 1, 2, 2)  # on both thresholds
    parts = m.pnn_parts(linear, X, soft)
    assert value(parts.p_dec) == 0.8 - 0.08
    assert value(parts.n_inc) == 0.75 - 0.8
    assert value(parts.n_mid) == 0.8 - 0.73
    assert value(m.pnn(linear, X, soft)) == (0.72 - 0.05 - 0.07 + 3) / 5


def test_the_sweep_is_pnn_at_each_pair():
    sweep = m.pnn_sweep(linear, X, S, a=[0.5, 0.8], b=[0.1, 0.2, 0.4]).pnn
    for (i, a), (j, b) in [((0, 0.5), (2, 0.4)), ((1, 0.8), (0, 0.1))]:
        assert value(sweep[0, i, j]) == float(m.pnn(linear, X, S, a=a, b=b))
    with pytest.raises(ValueError, match="b <= a"):
        m.pnn(linear, X, S, a=0.1, b=0.5)


def test_insertion_and_deletion_by_hand():
    curve = m.deletion_curve(linear, X, S, steps=4)
    assert_close(curve.confidences[0], torch.tensor([0.8, 0.3, 0.0, 0.2, 0.1]))
    assert_close(curve.fractions, torch.linspace(0, 1, 5))
    assert value(m.deletion(linear, X, S)) == (0.4 + 0.3 + 0 + 0.2 + 0.05) / 4
    curve = m.insertion_curve(linear, X, S, 0.0, steps=2)
    assert_close(curve.confidences[0], torch.tensor([0.1, 0.9, 0.8]))
    assert value(m.insertion(linear, X, S, 0.0, steps=2)) == 0.675


def test_rankings_use_signed_values_and_break_ties_in_reading_order():
    signed = torch.tensor([-3.0, -1, -1, -2]).view(1, 2, 2)
    curve = m.deletion_curve(linear, X, signed).confidences[0]
    assert_close(curve, torch.tensor([0.8, 0.5, 0.7, 0.6, 0.1]))


def seen_by(metric, x, **options):
    seen = []
    maps = images(1, x.shape[1:], 1)
    metric(lambda x: seen.append(x) or x.mean((2, 3)), x, maps, output="logits", **options)
    return torch.cat(seen)[3:]  # after the clean image, and the two that examine the model


def test_the_coiba_protocol():
    x = images(1, (3, 56, 60))
    inserted = seen_by(m.insertion, x)
    assert len(inserted) == 28
    assert_close(inserted[0], gaussian_blur(x[0], 51, 50.0))
    assert (seen_by(m.deletion, x) == 0).flatten(1).sum(1).tolist() == [*range(360, 10081, 360)]


def test_the_mhe_protocol():
    x, impulse = images(1), np.zeros((11, 11), np.float32)
    impulse[5, 5] = 1
    kernel = torch.from_numpy(gaussian_filter(impulse, 5)).expand(3, 1, 11, 11)
    inserted = seen_by(m.insertion, x, protocol="mhe")
    assert len(inserted) == 224
    assert_close(inserted[:1], conv2d(x, kernel, padding=5, groups=3))
    assert (seen_by(m.deletion, x, protocol="mhe")[-1] == x.min()).all()


MODEL_BASED = [m.dis, m.average_drop, m.average_increase, m.pnn, m.insertion, m.deletion]
LOCALISATION = [m.ehr, m.pointing_game, m.energy_pointing_game]
MODEL = TinyViT().double()


@may_warn(BASELINE_SUFFICES)
@pytest.mark.parametrize("metric", MODEL_BASED)
@given(seed=st.integers(0, 99), scale=st.sampled_from([1e-12, 0.3, 100]), chunk=st.integers(5, 40))
def test_range_scale_batch_and_chunks(metric, seed, scale, chunk):
    x, maps = (images(2, (3, 8, 8), seed + k, torch.float64) for k in (0, 1))
    scores = metric(MODEL, x, maps)
    assert ((scores >= 0) & (scores <= 1)).all()
    model = Wrapped(MODEL)
    assert_close(metric(model, x[1:], scale * maps[1:], max_examples_per_batch=chunk), scores[1:])
    assert max(model.batches) <= chunk


@may_warn(TRAINING_MODE)
@pytest.mark.parametrize("metric", MODEL_BASED)
def test_forms_of_attributions_and_a_constant_map(metric):
    model, x, small = TinyViT().train(), images(), images(2, (1, 4, 4), seed=1)
    full, before = interpolate(small, 16, mode="bilinear"), snapshot(model)
    for form in (small, full[:, 0], (full.expand(-1, 2, -1, -1),), full.numpy()):
        assert_close(metric(model, (x,), form), metric(model, x, full))
    small[0] = 0.7
    with caught() as texts:
        assert metric(model, x, small).isnan().tolist() == [True, False]
    assert count(texts, "constant map") == 1
    assert snapshot(model) == before
    with pytest.raises(ValueError, match=r"shape \(2, C, H, W\)"):
        metric(model, x, full[:1])


@pytest.mark.parametrize("metric", MODEL_BASED)
def test_volumes_score_as_their_pixels_do(metric):
    assert_close(metric(linear, X[..., None], S[..., None], 0.0), metric(linear, X, S, 0.0))


def test_signs():
    signed = torch.tensor([[[4.0, -2], [0, 1]]])
    assert value(m.area(signed)) == 5 / 16
    assert value(m.area(signed, sign="absolute")) == 7 / 16
    assert value(m.area(signed, sign="raw")) == 11 / 24


def test_dis_warns_when_a_blank_image_passes():
    with pytest.warns(UserWarning, match="dis says nothing"):
        m.dis(linear, X, S, baselines=0.99)


BOX = [torch.tensor([[0, 0, 2, 1]])]  # the top row of S


def test_localisation_by_hand():
    assert value(m.energy_pointing_game(S, BOX)) == 1.6 / 1.9
    assert value(m.pointing_game(S, BOX)) == 1
    # Of 0.3, 0.6 and 1, the quantile 0 keeps three values, the next five two, the last five one.
    ratios = [1.6 / 3] + [0.8] * 5 + [1.0] * 5
    assert value(m.ehr(S.double(), BOX)) == 0.1 * (sum(ratios) - (ratios[0] + 1) / 2)


def test_pointing_game_ties_and_tolerance():
    maps, region = torch.zeros(1, 8, 8), torch.zeros(1, 8, 8, dtype=torch.bool)
    maps[0, 0, 0] = maps[0, 3, 4] = region[0, 0, 0] = 1
    assert [float(m.pointing_game(maps, region, tolerance=t)) for t in (0, 4.9, 5)] == [0.5, 0.5, 1]


@pytest.mark.parametrize("metric", LOCALISATION)
@given(seed=st.integers(0, 99))
def test_boxes_are_their_union_and_scale_does_not_matter(metric, seed):
    maps, mask = images(1, (3, 6, 9), seed), torch.zeros(1, 6, 9, dtype=torch.bool)
    mask[0, 1:3, 2:7] = mask[0, 2:, 5:] = True
    boxes = torch.tensor([[2, 1, 7, 3], [5, 2, 10, 7]])
    expected = metric(maps, mask)
    assert 0 <= expected <= 1
    for regions in (
        [boxes],
        boxes[None],
        [boxes.tolist()],
        mask[:, None],
        mask.numpy(),
        list(mask),
    ):
        assert_close(metric(100 * maps, regions), expected)
    small = maps[..., ::3, ::3].abs()
    assert_close(metric(small, [boxes], image_size=(6, 9)), metric(small, mask))


@may_warn(CONSTANT_MAP)
@pytest.mark.parametrize("metric", LOCALISATION)
def test_localisation_edge_cases(metric):
    assert metric(torch.ones(1, 2, 2), BOX).isnan()
    assert metric(S, [torch.zeros(0, 4)]).isnan()
    assert value(metric(torch.tensor([[[1.0, 1], [-5, -5]]]), BOX)) == 1
    with pytest.raises(ValueError, match="ends before it starts"):
        metric(S, [torch.tensor([[2, 0, 1, 1]])])


def test_multi_label_probabilities_that_happen_to_sum_to_one_are_not_a_softmax():
    def logits(x):
        return torch.stack([20 * x.mean((1, 2, 3)) - 10, x.new_full((len(x),), -10)], dim=1)

    assert_close(m.dis(logits, X, S, output=torch.sigmoid), m.dis(logits, X, S, output="sigmoid"))


def test_maps_and_boxes_in_another_frame():
    with pytest.raises(ValueError, match="channels last"):
        m.deletion(TinyViT(), images(), images().permute(0, 2, 3, 1))
    with pytest.raises(ValueError, match="image_size"):
        m.ehr(S, [torch.tensor([[0, 0, 60, 60]])])
    with pytest.raises(ValueError, match="If you meant the class"):
        m.dis(TinyViT(), images(), images(), 281)
    with pytest.raises(ValueError, match="Pass target=1 for the column"):
        m.dis(lambda x: 3 * x.mean((1, 2, 3)), X, S, target=0)


@pytest.mark.parametrize("tolerance", [-1, np.nan, np.inf])
def test_a_tolerance_is_a_distance(tolerance):
    with pytest.raises(ValueError, match="distance in pixels"):
        m.pointing_game(S, S > 0.5, tolerance=tolerance)
