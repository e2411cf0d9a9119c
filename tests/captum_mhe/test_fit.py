import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from toys import OPPOSITION, SUPPORT, Planted, Wrapped

from captum_metrics import area, dis
from captum_mhe import fit_confidence
from captum_mhe.fit import ExponentSearch

ONES = torch.ones(1, 3, 32, 32)


def planted_map(support, opposition, background=1e-3):
    soft = torch.full((1, 1, 32, 32), float(background))
    soft[SUPPORT], soft[OPPOSITION] = support, opposition
    soft[..., 0, 0], soft[..., 0, 1] = 0, 1
    return soft


@given(st.floats(0.7, 0.99), st.floats(0.1, 0.99))
def test_a_fit_keeps_the_confidence_and_is_a_power_of_the_map(support, opposition):
    model, soft = Wrapped(Planted()), planted_map(support, opposition, background=1e-6)
    fitted = fit_confidence(model, ONES, 7 * soft)
    assert sum(model.batches) <= 23
    assert dis(model, ONES, fitted) <= 0.02
    assert area(fitted) <= 0.9
    gamma = fitted[SUPPORT].mean().log() / soft[SUPPORT].mean().log()
    assert_close(fitted, soft.expand_as(ONES) ** gamma, atol=1e-3, rtol=0)


def test_the_opposition_is_kept_where_fading_the_support_would_fit_too():
    model, soft = Planted(), planted_map(0.95, 0.4)
    closest = fit_confidence(model, ONES, soft)
    smallest = fit_confidence(model, ONES, soft, prefer="smallest")
    assert closest[OPPOSITION].mean() > 0.9
    assert smallest[OPPOSITION].mean() < 0.01
    assert dis(model, ONES, smallest) <= 0.02


def test_a_map_that_fits_is_left_alone():
    soft = planted_map(1, 1)
    (fitted,) = fit_confidence(Planted(), (ONES,), (soft,))
    assert_close(fitted, soft.expand_as(ONES))


def test_the_tolerance_is_at_most_a_tenth_of_the_confidence():
    model = Planted(bias=-6)
    fitted = fit_confidence(model, ONES, planted_map(0.95, 1), target=1)
    assert dis(model, ONES, fitted, target=1) <= 0.1 * model(ONES).softmax(1)[0, 1]


@pytest.mark.parametrize(
    ("model", "soft", "words"),
    [
        (Planted(), planted_map(1, 0, background=0), "binary"),
        (Planted(), planted_map(0, 0.5, background=0), "zeros stay zero"),
        (Planted(), planted_map(0.3, 0.3, background=0.9), "area of 0.9"),
        (Planted(3, 3, 1.2), planted_map(0.9, 0.2), "every mask passes"),
    ],
)
def test_failure_returns_the_map_unchanged_and_names_the_cause(model, soft, words):
    with pytest.warns(UserWarning, match=words):
        assert_close(fit_confidence(model, ONES, soft), soft.expand_as(ONES))


def climb(error_at, budget, smallest=False):
    """The exponent found for one example, and the sizes of the rounds."""
    rounds, one = [], torch.ones(1, dtype=torch.float64)

    def errors_at(exponents, wanted):
        rounds.append(exponents.numel())
        return error_at(exponents)

    search = ExponentSearch(-5 * one, error_at(0 * one), 0.02 * one, smallest)
    return float(search.run(errors_at, budget)[0]), rounds


@given(st.floats(-4.5, 4.5), st.integers(1, 19), st.sampled_from([0.2, -0.2, 1.0]), st.booleans())
def test_the_search_stays_in_its_budget_and_returns_only_fits(root, budget, slope, smallest):
    found, rounds = climb(lambda e: (slope * (root - e)).tanh(), budget, smallest)
    assert sum(rounds) <= budget
    assert len(rounds) <= 3
    assert abs(slope * (found - root)) <= 0.0201 or (math.isnan(found) and budget < 12)


def test_a_slight_excess_sharpens_the_map_instead_of_flattening_it():
    assert 0 < climb(lambda e: torch.where(e < -3, 0, 0.03 - 0.02 * e), 12)[0] <= 1


def test_a_batch_is_fitted_in_as_many_passes_as_one_image_and_as_if_alone():
    model = Wrapped(Planted())
    maps = torch.cat([planted_map(*pair) for pair in [(0.8, 0.3), (1, 1), (0.95, 0.9)]]).double()
    together = fit_confidence(model, ONES.double().expand(3, -1, -1, -1), maps)
    assert len(model.batches) <= 6  # the clean images, the baselines, the maps, and three rounds
    assert_close(together[2:], fit_confidence(model, ONES.double(), maps[2:]))
