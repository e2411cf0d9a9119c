"""The scores that cannot be bought, and the controls."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from torch.testing import assert_close
from toys import TinyViT, images

import captum_metrics as metrics

WEIGHTS = torch.tensor([0.1, 0.4, 0.2, 0.3]).view(1, 1, 2, 2)
ONES = torch.ones(1, 1, 2, 2)


def additive(x):
    p = 0.05 + 0.9 * (x * WEIGHTS).sum((1, 2, 3))
    return torch.stack([1 - p, p], 1)


def test_the_gain_of_an_additive_model_by_hand():
    least_first, most_first = [1, 0.9, 0.7, 0.4, 0], [1, 0.6, 0.3, 0.1, 0]
    expected = 0.9 * (sum(least_first) - sum(most_first)) / 4
    gain = metrics.relevance_gain(additive, ONES, WEIGHTS, fills="baseline", steps=4)
    assert_close(gain, torch.tensor([expected]))


def test_each_fill_has_its_column():
    model, x, maps = TinyViT(), images(2), images(2, seed=1)
    parts = metrics.relevance_gain_parts(model, x, maps, steps=4)
    for column, fill in zip(parts.T, ("baseline", "blur", "colours"), strict=True):
        assert_close(column, metrics.relevance_gain(model, x, maps, fills=[fill], steps=4))
    assert_close(parts.mean(1), metrics.relevance_gain(model, x, maps, steps=4))
    assert_close(parts[1:], metrics.relevance_gain_parts(model, x[1:], maps[1:], steps=4))
    reseeded = metrics.relevance_gain_parts(model, x, maps, steps=4, seed=1)
    assert (reseeded != parts).any(0).tolist() == [False, False, True]


def test_a_blur_leaves_a_flat_image_as_it_is():
    parts = metrics.relevance_gain_parts(additive, ONES, WEIGHTS, steps=4)[0]
    assert parts[1].abs() < 1e-6 < 0.05 < parts[2] < parts[0]


@given(st.integers(0, 1000))
def test_a_map_and_its_negative_cancel_so_chance_scores_zero(seed):
    model, x, maps = TinyViT(), images(1), images(1, seed=seed).round()  # with ties
    gain, opposite = (metrics.relevance_gain(model, x, m, steps=3) for m in (maps, -maps))
    assert_close(gain, -opposite)


def test_everything_buys_pnn_and_dis_but_no_gain():
    def model(x):
        return 12 * x[..., 4:12, 4:12].mean((1, 2, 3)) - 8

    x = torch.ones(1, 1, 32, 32)
    ones = metrics.everything(x)
    assert ones.sum() == 1023
    assert metrics.dis(model, x, ones) == 0
    assert metrics.pnn(model, x, ones) > 0.79
    assert metrics.relevance_gain(model, x, ones).abs() < 1e-3


def test_the_other_controls():
    x = torch.zeros(2, 3, 33, 41)
    x[..., 30:] = 1
    blob = metrics.centre(x)
    assert divmod(int(blob[1].argmax()), 41) == (16, 20)
    assert_close(blob, blob.flip(2, 3))
    assert metrics.edges(x)[0, 0, 5].argmax() in (29, 30)
    assert metrics.edges(x)[..., :15].max() < 1e-6


def test_seed_agreement_is_spearmans_correlation():
    x = images(2)

    def noisy(inputs, seed, scale):
        return (inputs + scale * images(2, seed=seed + 7))[:, :1].round()

    found = metrics.seed_agreement(noisy, x, scale=1)
    expected = spearmanr(*(noisy(x, seed, 1)[1].flatten() for seed in (0, 1))).statistic
    assert found[1] == pytest.approx(expected, abs=1e-6)
    assert_close(metrics.seed_agreement(noisy, x, scale=0), torch.ones(2))
    state = torch.get_rng_state()
    assert metrics.seed_agreement(lambda x: torch.randn_like(x), x).abs().max() < 0.3
    assert torch.equal(state, torch.get_rng_state())


def test_class_contrast_tells_a_map_that_follows_the_target():
    classes = torch.tensor([0, 1, 1, 2, 3, 4])
    x = classes.float().view(-1, 1, 1, 1).expand(-1, 1, 8, 12)

    def own(mosaics, target):
        assert all(len(one.round().unique()) == 4 for one in mosaics)
        return (mosaics.round() == torch.tensor(target).view(-1, 1, 1, 1)).float() - 0.5

    assert_close(metrics.class_contrast(own, x, classes), torch.ones(6))
    blind = metrics.class_contrast(lambda m, target: metrics.centre(m), x, classes)
    assert_close(blind, torch.full((6,), 0.25))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: metrics.relevance_gain(additive, ONES, WEIGHTS, fills=["black"]), "'blur'"),
        (lambda: metrics.relevance_gain(additive, ONES, WEIGHTS, fills=[]), "'blur'"),
        (lambda: metrics.seed_agreement(abs, ONES, seeds=(1, 1)), "two different"),
        (lambda: metrics.class_contrast(abs, images(4), [0, 1, 2, 2]), "four classes"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(ValueError, match=words):
        call()
