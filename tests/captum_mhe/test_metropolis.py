"""The chains against distributions that can be enumerated."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import interpolate
from torch.testing import assert_close
from toys import may_warn
from warned import DISAGREEMENT, WEAK_EVIDENCE

from captum_common.score.readings import Reading, output_distance
from captum_common.seeding import make_generator
from captum_mhe import MHE, MHEe, MHEPro
from captum_mhe.diagnostics import effective_sample_size
from captum_mhe.guided import CrankNicolson
from captum_mhe.metropolis import Kernel, State, accept, log_confidence, run_chains, step
from captum_mhe.paper import (
    DistanceFlips,
    FixedFlips,
    PriorRedraws,
    needless_growth,
    within_epsilon,
)

MASKS = torch.tensor(list(itertools.product([False, True], repeat=9)))
COSTS = torch.linspace(0.02, 0.3, 9, dtype=torch.float64)


def reading_at(distances):
    log_odds = (3 - 4 * distances)[..., None]
    return Reading(log_odds, distances[..., None], log_odds, log_odds > 0)


def read_steep(masks):
    """A distance that grows with every cell that is off, up to 1.44."""
    return reading_at((~masks).double() @ COSTS)


def steep(masks, fresh=None):
    return State(masks, masks, read_steep(masks))


def visits(kernel, n_chains=2000, n_steps=150, burn_in=50):
    start = steep(torch.ones(1, n_chains, 9, dtype=torch.bool))
    trace = run_chains(start, kernel, steep, [make_generator(0)], n_steps=n_steps, burn_in=burn_in)
    return trace.visited[0, burn_in:]


def worst_deviation(visited, weights):
    """In standard errors, taken over the independent chains, of each mask's share of the visits."""
    expected = weights / weights.sum()
    codes = (visited.long() * 2 ** torch.arange(8, -1, -1)).sum(-1).T
    shares = torch.zeros(len(codes), 512).scatter_add_(1, codes, torch.ones(codes.shape))
    shares /= codes.shape[1]
    assert not shares[:, expected == 0].any()
    error = (shares.var(0) / len(shares) + expected / codes.numel()).sqrt()
    return ((shares.mean(0) - expected).abs() / error)[expected > 0].max()


@pytest.mark.parametrize("epsilon", [0.5, 0.8])
def test_algorithm_1_visits_exp_minus_dis(epsilon):
    distances = steep(MASKS).distance
    kernel = Kernel(DistanceFlips(1, 9, beta=0.1), within_epsilon(epsilon))
    visited = visits(kernel)
    assert worst_deviation(visited, (-distances).exp() * (distances < epsilon)) < 4.5
    assert worst_deviation(visited, (distances < epsilon).double()) > 5.5  # the test has power


def test_the_ratio_of_qs_is_needed():
    class Uncorrected(DistanceFlips):
        def log_ratio(self, state, proposed):
            return 0.0

    distances = steep(MASKS).distance
    visited = visits(Kernel(Uncorrected(1, 9, beta=0.1), within_epsilon(0.8)))
    assert worst_deviation(visited, (-distances).exp() * (distances < 0.8)) > 8


@pytest.mark.parametrize("rate", [0.2, 0.5])
def test_algorithm_2_visits_the_confidence(rate):
    visited = visits(Kernel(FixedFlips(rate), log_confidence))
    assert worst_deviation(visited, read_steep(MASKS).log_odds[:, 0].sigmoid()) < 4.5


def test_algorithm_3_visits_the_prior_times_exp_minus_dis():
    prior, distances = torch.linspace(0.7, 0.3, 9).double(), steep(MASKS).distance
    visited = visits(Kernel(PriorRedraws(prior[None]), within_epsilon(0.8)))
    weights = torch.where(MASKS, prior, 1 - prior).prod(1) * (-distances).exp() * (distances < 0.8)
    assert worst_deviation(visited, weights) < 4.5


def test_the_fast_proposal_visits_the_normal_prior_times_the_target():
    def evaluate(noise, wanted=None):
        return State(noise, noise > 0, reading_at((noise[..., 0].double() - 1) ** 2 / 2))

    proposal, generators = CrankNicolson(0.4), [make_generator(0)]
    noise = torch.randn(1, 20_000, 2, generator=generators[0])
    state, kernel = evaluate(noise), Kernel(proposal, lambda state: -state.distance)
    for _ in range(30):
        state, _ = step(state, kernel, evaluate, generators)
    assert torch.equal(state.mask, state.position > 0)  # a chain's mask moves with its position
    # N(0, 1) times N(1, 1) is N(1/2, 1/2), and the other axis keeps its prior.
    assert_close(state.position[0].mean(0), torch.tensor([0.5, 0.0]), atol=0.03, rtol=0)
    assert_close(state.position[0].var(0), torch.tensor([0.5, 1.0]), atol=0.04, rtol=0)


def test_the_public_paper_preset_visits_the_enumerated_distribution():
    def model(x):
        return torch.stack([x.flatten(1) @ (3 * COSTS), x.new_full((len(x),), 3.0)], dim=1)

    x = torch.ones(1, 1, 3, 3, dtype=torch.float64)
    options = {"n_chains": 1000, "n_samples": 150_004, "burn_in": 50, "compact": False}
    record = MHE(model).explain(
        x, preset="paper", grid_size=3, epsilon=0.5, seed=0, keep_samples=True, **options
    )
    distances = (model(MASKS.double()).softmax(1) - model(x).softmax(1)).norm(4, dim=1)
    visited = record.samples[0][0].visited[50:]
    assert worst_deviation(visited, (-distances).exp() * (distances < 0.5)) < 4.5


def toy(x):
    return torch.stack([(x[:, 0, :6] * 12).mean((1, 2)), x.new_full((len(x),), 5.0)], dim=1)


@may_warn(DISAGREEMENT)
@pytest.mark.parametrize("kind", [MHE, MHEe, MHEPro])
def test_the_paper_map_is_the_sum_of_recorded_masks_times_their_confidence(kind):
    x = torch.ones(1, 1, 12, 12, dtype=torch.float64)
    record = kind(toy).explain(x, preset="paper", n_samples=804, seed=0, keep_samples=True)
    trace = record.samples[0][-1]
    side = math.isqrt(trace.masks.shape[-1])
    total = torch.zeros_like(x)
    for cells in trace.masks[trace.burn_in :][trace.accepted[trace.burn_in :]]:
        mask = interpolate(cells.view(1, 1, side, side).double(), 12, mode="bilinear")
        total += mask * toy(x * mask).softmax(1)[0, 0]
    assert_close(record.attribution, (total - total.min()) / (total.max() - total.min()))
    sides = [math.isqrt(stage.masks.shape[-1]) for stage in record.samples[0]]
    assert sides == ([5, 7, 9, 11] if kind is MHEPro else [8])
    assert trace.burn_in == (5 if kind is MHEPro else 20)


def test_mhe_pro_proposes_from_the_last_stages_map():
    record = MHEPro(toy).explain(
        torch.ones(1, 1, 12, 12), preset="paper", seed=0, keep_samples=True
    )
    density = record.samples[0][-1].masks.float().mean((0, 1)).view(11, 11)
    assert density[:4].mean() > 0.8 > 0.4 > density[7:].mean()


@may_warn(*WEAK_EVIDENCE)
def test_a_first_stage_that_records_nothing_passes_on_a_prior_of_one_half():
    options = {"epsilon": 1e-9, "burn_in": 0, "n_stages": 2, "n_samples": 800, "seed": 0}
    record = MHEPro(lambda x: 6 * x.mean((1, 2, 3)) - 3).explain(
        torch.ones(1, 1, 12, 12), preset="paper", keep_samples=True, **options
    )
    assert record.samples[0][-1].masks.float().mean() == pytest.approx(0.5, abs=0.01)


def test_an_unchanged_proposal_costs_no_query_and_is_not_accepted():
    asked = []

    def evaluate(masks, wanted):
        asked.append(wanted)
        return steep(masks)

    state = steep(torch.ones(1, 200, 9, dtype=torch.bool))
    kernel = Kernel(FixedFlips(0.05), within_epsilon(9))
    _, transition = step(state, kernel, evaluate, [make_generator(0)])
    unchanged = transition.proposed.mask.all(-1)
    assert unchanged.any()
    assert torch.equal(asked[0], ~unchanged)
    assert not transition.accepted[unchanged].any()


def test_compactness_never_grows_a_mask_that_fits_well():
    kernel = Kernel(FixedFlips(0.2), within_epsilon(99), needless_growth(99))
    sizes = visits(kernel, n_chains=50, n_steps=30, burn_in=0).sum(-1)
    assert (sizes.diff(dim=0) <= 0).all()
    assert sizes[-1].float().mean() < 3


def test_of_several_proposals_a_chain_moves_to_the_best_accepted():
    state = steep(torch.ones(1, 50, 9, dtype=torch.bool))
    kernel = Kernel(FixedFlips(0.3), within_epsilon(0.4))
    moved, transition = step(state, kernel, steep, [make_generator(0)], n_proposals=4)
    distances = transition.proposed.distance.masked_fill(~transition.accepted, torch.inf)
    assert_close(moved.distance, distances.view(1, 50, 4).amin(-1).nan_to_num(posinf=0))


def test_burn_in_cools_a_stuck_chain_to_one_flip_a_step_and_then_stops():
    def evaluate(masks, wanted):
        return State(masks, masks, reading_at((~masks).any(-1).double()))

    def scale_after(burn_in):
        proposal = DistanceFlips(1, 64, beta=0.1)
        kernel = Kernel(proposal, within_epsilon(0.1))
        full = torch.ones(1, 8, 64, dtype=torch.bool)
        start = evaluate(full, None)
        run_chains(start, kernel, evaluate, [make_generator(0)], n_steps=60, burn_in=burn_in)
        return float(proposal.cooling.scale)

    assert scale_after(0) == 1
    assert scale_after(50) * 0.1 * 64 == pytest.approx(1)


@given(st.floats(-5, 5))
def test_acceptance_has_the_metropolis_probability(log_ratio):
    uniforms = (torch.arange(10_000) + 0.5) / 10_000
    share = accept(torch.tensor(log_ratio), uniforms).float().mean()
    assert share == pytest.approx(min(1, math.exp(log_ratio)), abs=2e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("l1", 0.8),
        ("l2", 0.26**0.5),
        ("l4", 0.0338**0.25),
        ("linf", 0.4),
        ("target", 0.3),
        ("dice", 1 - 2 * 0.33 / (0.54 + 0.38)),
    ],
)
def test_distances(name, expected):
    clean, masked = torch.tensor([[0.7, 0.2, 0.1]]), torch.tensor([[0.3, 0.5, 0.2]])
    assert output_distance(name, masked, clean, torch.tensor([[1]])) == pytest.approx(expected)


@pytest.mark.parametrize("rate", [0.05, 0.2, 0.5])
def test_effective_sample_size_of_a_two_state_chain(rate):
    flips = torch.rand(2000, 4, 16) < rate
    visited = (flips.cumsum(0) + torch.randint(2, (4, 16))) % 2 == 1
    assert effective_sample_size(visited) == pytest.approx(8000 * rate / (1 - rate), rel=0.1)


def test_chains_that_are_stuck_apart_count_once_each():
    stuck = (torch.rand(1, 8, 64) < 0.5).expand(500, -1, -1)
    assert effective_sample_size(stuck) == pytest.approx(8, rel=0.01)
