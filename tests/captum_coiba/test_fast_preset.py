"""CoIBA's default, on models whose tokens' worth is known."""

import math
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from toys import TinyViT, images

from captum_coiba import CoIBA
from captum_coiba.objective import Gradients
from captum_coiba.optimise import priced_step
from captum_common.seeding import make_generator

PHOTOS = images(64, seed=5, dtype=torch.float64)
X = images(1, dtype=torch.float64)


class Reader(nn.Module):
    """Its log-odds are 3 on X, and linear in how like X's each of 8x8 tokens is."""

    def __init__(self, weights):
        super().__init__()
        self.layer, self.weights = nn.Conv2d(3, 4, 2, 2).double(), weights
        nn.init.normal_(self.layer.weight, generator=make_generator(0))
        self.pattern = (self.layer(X) - self.layer(PHOTOS).mean(0)).detach()
        self.clean = self.layer(X).detach()
        self.eval()

    def forward(self, x):
        odds = 3 + ((self.layer(x) - self.clean) * self.pattern * self.weights).sum((1, 2, 3))
        return torch.stack([odds, 0 * odds], 1)


def bits(model, **options):
    explainer = CoIBA(model, model.layer, output="logits").calibrate(PHOTOS)
    return explainer.attribute(X, target=0, resolution="layer", seed=0, **options)[0, 0]


def ramp(height):
    return height * torch.linspace(0, 1, 64, dtype=torch.float64).view(8, 8)


# The second loses its prediction on the way, and the third cannot spare its background.
@pytest.mark.parametrize(("height", "closes"), [(1e-4, True), (0.03, True), (0.1, False)])
def test_it_matches_the_equations(height, closes):
    model, generator = Reader(ramp(height)), make_generator(0, 0)
    seen = model.layer(PHOTOS).detach()
    sigma = seen.std(0).clamp(min=0.5 * seen.std(0).mean())
    squared = (model.pattern[0] / sigma).square().mean(0)
    near = (-0.5 * ((torch.arange(8.0) - torch.arange(8.0)[:, None]) / 0.7) ** 2).double().exp()
    near /= near.sum(1, keepdim=True)
    a, nats, prices = torch.full((8, 8), 2.0, dtype=torch.float64), 0, set()

    def confidence_through(lam):
        eta = torch.randn(8, 8, 4, generator=generator).permute(2, 0, 1)
        change = (1 - lam) * (sigma * eta - model.pattern[0])
        return (3 + (change * model.pattern[0] * model.weights).sum()).sigmoid()

    for update in range(5):
        lam = (near @ a @ near.T).sigmoid()
        confidence = confidence_through(lam)
        prices.add(price := float(confidence > 0.5 / (1 + math.exp(-3))))
        gain = model.pattern[0].square().sum(0) * model.weights
        worth = gain / (1 / (1 - lam) - (1 - lam) + lam * squared)
        a += (worth / worth.abs().mean() - price).tanh()
        lam = (near @ a @ near.T).sigmoid()
        kl = -(1 - lam).log() + (1 - lam) ** 2 / 2 + lam**2 * squared / 2 - 0.5
        nats += 4 * kl / 3 * (update >= 2)
    assert len(prices) == (1 if height < 0.01 else 2)
    if closes:
        nats *= (nats / nats.quantile(0.9)).clamp(max=1)
    assert_close(bits(model), nats / math.log(2), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("height", [1e-4, 0.1])
def test_the_records_gates_let_exactly_its_bits_pass_and_keep_the_prediction(height):
    model = Reader(ramp(height))
    explainer = CoIBA(model, model.layer, output="logits").calibrate(PHOTOS)
    record = explainer.explain(X, target=0, seed=0)
    spread = model.layer(PHOTOS).detach().std(0)
    squared = (model.pattern / spread.clamp(min=0.5 * spread.mean())).square()
    lam = record.kept
    kl = -(1 - lam).log() + (1 - lam) ** 2 / 2 + lam**2 * squared / 2 - 0.5
    assert_close(record.bits, kl.sum(1, keepdim=True) / math.log(2), rtol=1e-4, atol=1e-6)
    assert record.bottleneck_confidence > 0.25 * record.confidence


def test_one_token_that_matters_stands_alone():
    weights = torch.full((8, 8), 1e-6, dtype=torch.float64)
    weights[2, 5] = 0.01
    found = bits(Reader(weights))
    assert found[2, 5] > 3 * found.median()
    assert found.argmax() == 2 * 8 + 5


def test_a_higher_beta_lets_fewer_bits_pass():
    totals = [bits(Reader(ramp(1e-4)), beta=beta).sum() for beta in (0.5, 1, 2)]
    assert totals[0] > totals[1] > totals[2]


def test_a_unit_that_calibration_never_excited_makes_no_spike():
    model = Reader(ramp(1e-4))
    photos = PHOTOS.clone()
    photos[..., :2, :2] = 0
    explainer = CoIBA(model, model.layer, output="logits").calibrate(photos)
    found = explainer.attribute(X, target=0, resolution="layer", seed=0)[0, 0]
    assert found[0, 0] < found[4:].mean()


@given(st.integers(0, 999), st.floats(1e-6, 1e6))
def test_a_step_keeps_the_order_of_worth_at_any_scale(seed, scale):
    score = torch.randn(2, 9, 1, generator=make_generator(seed), dtype=torch.float64)

    def step(score):
        return priced_step(Gradients(score, torch.ones_like(score), None), range(9), torch.ones(2))

    assert torch.equal(step(score).argsort(1), score.argsort(1))
    assert_close(step(score * torch.tensor([scale, 1]).view(2, 1, 1)), step(score))


def test_only_the_predicted_class_gets_the_balanced_gradient(monkeypatch):
    model, x = TinyViT(), images(1).repeat(2, 1, 1, 1)
    targets = model(x)[0].argsort()[[-1, 0]]
    explainer = CoIBA(model).calibrate(images(8, seed=1))
    ours = explainer.attribute(x, target=targets, seed=0)
    monkeypatch.setattr("captum_coiba.objective.Balanced", nullcontext)
    plain = explainer.attribute(x, target=targets, seed=0)
    assert_close(ours[1], plain[1])
    assert not torch.allclose(ours[0], plain[0], rtol=0.01)
