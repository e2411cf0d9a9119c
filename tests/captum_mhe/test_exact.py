"""Few groups get exact Shapley values, and a bag's tiles are told apart."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from toys import may_warn
from warned import WEAK_EVIDENCE

from captum_mhe import MHE, MHEe, MHEPro
from captum_mhe.exact import shapley_values

pytestmark = may_warn(*WEAK_EVIDENCE)


def explained(weights, kind=MHE, **options):
    """Return the record of a row of groups, whose log-odds add up with these weights."""
    weights = torch.tensor(weights, dtype=torch.float32)
    x, groups = torch.ones(1, 1, 2, len(weights)), torch.arange(len(weights))
    explainer = kind(lambda x: x[:, 0, :1] @ weights - 1, output="logits")
    return explainer.explain(x, target=1, feature_mask=groups, seed=0, **options)


@given(st.integers(2, 5), st.integers(0, 99))
def test_the_values_are_the_mean_gains_over_every_order(n_groups, seed):
    scores = torch.randn(2**n_groups, generator=torch.Generator().manual_seed(seed)).double()
    orders = [*itertools.permutations(range(n_groups))]
    expected = torch.zeros(n_groups, dtype=torch.float64)
    for order in orders:
        shown = 0
        for group in order:
            expected[group] += (scores[shown + 2**group] - scores[shown]) / len(orders)
            shown += 2**group
    assert_close(shapley_values(scores), expected)


@pytest.mark.parametrize("kind", [MHE, MHEe, MHEPro])
@pytest.mark.parametrize("weights", [[4, 0], [0, 4], [4, 2], [2, 2], [1, 4, 0, -2]])
def test_the_map_is_in_proportion_to_the_effects(kind, weights):
    record = explained(weights, kind)
    shares = torch.tensor(weights) / max(weights)
    assert_close(record.signed[0, 0, 0], shares)
    kept = shares.relu() if kind is MHEe else shares.abs()
    assert_close(record.mask[0, 0, 0], kept**record.gamma)
    assert not record.standard_error.any()


@pytest.mark.parametrize("n_groups", range(2, 13))
def test_one_cause_is_found_among_any_number_of_groups(n_groups):
    record = explained([0] * (n_groups - 1) + [4])
    assert record.mask[0, 0, 0, -1] > 0.9
    assert record.mask[0, 0, 0, :-1].max() < 0.1
    assert record.n_queries <= 512


def test_each_example_may_have_its_own_number_of_groups():
    groups = torch.stack([torch.arange(12) // 6, torch.arange(12)]).view(2, 1, 1, 12)
    explainer = MHE(lambda x: 4 * x[:, 0, 0, :1] - 1, output="logits")
    maps = explainer.attribute(torch.ones(2, 1, 2, 12), target=1, feature_mask=groups, seed=0)
    assert (maps[:, 0, 0] > 0.5).sum(1).tolist() == [6, 1]


def test_the_tiles_of_a_bag_are_told_apart():
    explainer = MHE(lambda x: 6 * x[:, 5].mean((1, 2, 3)) - 3, "logits", input_axes="BTCHW")
    mass = explainer.attribute(torch.ones(1, 16, 3, 8, 8), target=1, seed=0)[0].mean((1, 2, 3))
    assert mass.argmax() == 5
    assert mass.topk(2).values[1] < 0.3 * mass.max()
    with pytest.raises(ValueError, match="feature_mask"):
        explainer.attribute(torch.ones(1, 40, 3, 8, 8))
