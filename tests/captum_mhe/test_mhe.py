"""The MHE family on models whose evidence is planted."""

import dataclasses

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from torch import nn
from torch.testing import assert_close
from toys import (
    NEUTRAL,
    OPPOSITION,
    SUPPORT,
    Planted,
    TinyViT,
    Wrapped,
    caught,
    count,
    images,
    may_warn,
)
from warned import BASELINE_SUFFICES, POOR_MIXING, UNFITTED, WEAK_EVIDENCE

from captum_metrics import area, dis
from captum_mhe import MHE, MHEe, MHEPro

ONES = torch.ones(1, 3, 32, 32)


def assert_holds_both(record):
    mask, signed = record.attribution, record.signed
    assert mask[SUPPORT].mean() > mask[NEUTRAL].mean() + 0.1
    assert mask[OPPOSITION].mean() > mask[NEUTRAL].mean() + 0.1
    assert signed[SUPPORT].mean() > 0.15
    assert signed[OPPOSITION].mean() < -0.15
    assert signed[NEUTRAL].abs().mean() < 0.08


@pytest.mark.parametrize("kind", [MHE, MHEPro])
@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("weights", [(6, 3, -1.8), (8, 6, -1.2), (6, 2, -3.5), (12, 3, -5)])
def test_the_map_holds_support_and_opposition(kind, gradients, weights):
    record = kind(Planted(*weights)).explain(ONES, target=1, gradients=gradients, seed=0)
    assert_holds_both(record)
    assert dis(Planted(*weights), ONES, record.attribution, target=1) <= 0.02


@pytest.mark.parametrize("kind", [MHE, MHEPro])
def test_the_paper_map_holds_an_opposition_that_less_support_cannot_offset(kind):
    def model(x):
        support = (1.4 * x[SUPPORT].mean((1, 2, 3))).clamp(max=1)
        opposition = x[OPPOSITION].mean((1, 2, 3))
        return torch.where(support < 1, 4 * support - 7, 4.3 - 4 * opposition)

    assert_holds_both(kind(model).explain(ONES, target=1, preset="paper", seed=0))


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_mhe_e_drops_the_opposition(preset):
    mask = MHEe(Planted()).attribute(ONES, target=1, preset=preset, seed=0)
    assert mask[SUPPORT].mean() > mask[NEUTRAL].mean() + 0.2
    assert mask[OPPOSITION].mean() < mask[NEUTRAL].mean()


def test_the_record_agrees_with_the_model_and_the_metrics():
    model, x = Wrapped(Planted()), ONES + 0.1 * images(2, (3, 32, 32))
    baselines = torch.full((1, 3, 1, 1), -0.2)
    with caught() as texts:
        record = MHE(model).explain(x, baselines, seed=0)
    assert texts == []
    assert sum(model.batches) == record.n_queries.sum()
    assert (record.n_queries <= 76).all()
    assert record.target.tolist() == [1, 1]
    assert_close(record.explained_input, baselines + record.attribution * (x - baselines))
    assert_close(record.area, area(record.attribution))
    unfitted = MHE(model).attribute(x, baselines, seed=0, fit=False, n_samples=76 - 18)
    for confidence, inputs in [
        (record.confidence, x),
        (record.explained_confidence, record.explained_input),
        (record.unfitted_confidence, baselines + unfitted * (x - baselines)),
        (record.baseline_confidence, baselines.expand_as(x)),
    ]:
        assert_close(confidence, model(inputs).softmax(1)[:, 1])
    assert torch.equal(MHE(model).attribute(x, baselines, seed=0, signed=True), record.signed)
    assert len(repr(record)) < 200
    with pytest.raises(dataclasses.FrozenInstanceError):
        record.area = 0
    figure = record.plot(1, label="$cat$")
    assert figure.axes[0].get_title() == f"$cat$\nconfidence {record.confidence[1]:.3f}"
    pyplot.close(figure)


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize("kind", [MHE, MHEe, MHEPro])
@pytest.mark.parametrize("preset", ["fast", "paper"])
@pytest.mark.parametrize("n_samples", [100, 333])
def test_n_samples_counts_everything(kind, preset, n_samples):
    model = Wrapped(nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), Planted()).eval())
    kind(model).explain(ONES, preset=preset, n_samples=n_samples, seed=0)
    assert 0.6 * n_samples < sum(model.batches) <= n_samples


def test_several_classes_share_one_run():
    model = Wrapped(Planted())
    against, support = MHE(model).explain_classes(ONES, [0, 1], gradients=False, seed=0)
    assert sum(model.batches) <= 512 + 25
    assert_holds_both(support)
    assert_close(against.signed, -support.signed)


@may_warn(BASELINE_SUFFICES)
def test_with_sigmoid_outputs_other_labels_are_irrelevant():
    def halves(x):
        return 6 * torch.stack([x[..., :16].mean((1, 2, 3)), x[..., 16:].mean((1, 2, 3))], 1) - 3

    record = MHE(halves, output="sigmoid").explain(ONES, target=0, seed=0)
    assert record.signed[..., :14].mean() > 0.4
    assert record.signed[..., 20:].abs().mean() < 0.06
    assert MHE(halves).explain(ONES, target=0, seed=0).signed[..., 20:].mean() < -0.3


def test_a_tuple_target_indexes_several_heads():
    def heads(x):
        return torch.stack([Planted()(x), -Planted()(x)], dim=1)

    signed = MHE(heads, output="sigmoid").attribute(ONES, target=(1, 1), signed=True, seed=0)
    assert signed[SUPPORT].mean() < -0.3 < 0.1 < signed[OPPOSITION].mean()


def test_a_remote_model_that_returns_numpy():
    remote = MHE(lambda x: np.array(Planted()(x).softmax(1).tolist())).attribute(ONES, seed=0)
    assert_close(remote, MHE(Planted()).attribute(ONES, gradients=False, seed=0), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", [MHE, MHEe, MHEPro])
@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_volumes(kind, preset):
    corner = (..., slice(0, 4), slice(6, 12), slice(0, 8))
    x = torch.ones(1, 1, 8, 12, 16)
    mask = kind(lambda x: 7 * x[corner].mean((1, 2, 3, 4)) - 4).attribute(
        x, preset=preset, n_samples=1000, seed=0
    )
    assert mask[corner].mean() > 0.6
    assert mask[corner].mean() > mask[..., 5:, :, :].mean() + 0.2


def test_a_non_square_grid_keeps_its_axes():
    options = {"preset": "paper", "n_samples": 400, "seed": 0}
    mask = MHEe(Planted()).attribute(ONES, target=1, grid_size=(1, 4), **options)[0, 0]
    assert_close(mask, mask[:1].expand_as(mask))
    assert 16 <= mask[0].argmax() < 32


def test_an_image_smaller_than_the_grid_gets_a_cell_per_pixel():
    mask = MHE(lambda x: 6 * x[:, 0, 1, 3] - 3).attribute(torch.ones(1, 1, 3, 5), seed=0)
    assert divmod(int(mask.argmax()), 5) == (1, 3)


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize("kind", [MHE, MHEe, MHEPro])
@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_feature_mask(kind, preset):
    ids = torch.zeros(32, 32, dtype=torch.long)
    ids[SUPPORT], ids[OPPOSITION], ids[NEUTRAL] = 70, 3, 11
    record = kind(Planted()).explain(
        ONES, target=1, feature_mask=ids, preset=preset, n_samples=500, seed=0
    )
    assert (record.attribution[SUPPORT] == 1).all()
    assert len(record.attribution.unique()) <= 4
    assert (record.signed[SUPPORT] > 0).all()
    assert (record.signed[OPPOSITION] < 0).all()


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_among_few_cells_no_mask_is_sent_twice(preset):
    ids, seen = torch.arange(1024).view(32, 32) // 256, []

    def model(x):
        seen.extend(tuple(row) for row in x[:, 0, ::8, 0].tolist())
        return Planted()(x)

    record = MHEe(model).explain(ONES, target=1, feature_mask=ids, preset=preset, seed=0)
    assert (
        record.n_queries == len(seen) == 18
    )  # the masks, the image again, and the explained image


@pytest.mark.parametrize("kind", [MHE, MHEe, MHEPro])
@pytest.mark.parametrize(("gradients", "most_passes"), [(False, 18), (True, 33)])
def test_the_rounds_are_few_and_wide(kind, gradients, most_passes):
    model = Wrapped(Planted())
    kind(model).attribute(ONES, gradients=gradients, internal_batch_size=4096, seed=0)
    assert len(model.batches) <= most_passes


def test_more_queries_buy_a_truer_map():
    weights = nn.functional.avg_pool2d(images(1, (1, 34, 34)), 3, 1)

    def likeness(n_samples):
        explainer = MHEe(lambda x: 0.3 * ((x[:, :1] - 1) * weights).sum((1, 2, 3)) + 2)
        signed = explainer.attribute(
            ONES, 0.0, target=1, signed=True, n_samples=n_samples, gradients=False, seed=0
        )
        return torch.stack([signed[0, 0].flatten(), weights.flatten()]).corrcoef()[0, 1]

    few, some, many = map(likeness, (128, 512, 2048))
    assert few + 0.1 < some < many - 0.03
    assert many > 0.8


def test_a_feature_mask_per_example():
    ids = torch.stack([torch.arange(1024).view(1, 32, 32) // size for size in (128, 64)])
    explainer, x = MHE(Planted()), ONES.double()
    both = explainer.attribute(x.repeat(2, 1, 1, 1), feature_mask=(ids,), seed=0)
    assert_close(both[1:], explainer.attribute(x, feature_mask=ids[1], seed=0))
    assert not torch.allclose(both[0], both[1])


@may_warn(POOR_MIXING)
@pytest.mark.parametrize(
    "options",
    [
        {"n_chains": 1},
        {"n_chains": 1, "gradients": False},
        {"n_proposals": 3, "n_chains": 4, "gradients": False},
        {"n_proposals": 3, "n_chains": 4},
        {"distance": "dice", "epsilon": 0.02},
        {"preset": "paper", "n_chains": 1, "n_proposals": 8},
        {"preset": "paper", "proposal": "random", "grid_size": 4},
    ],
    ids=str,
)
def test_ablations_still_find_the_evidence(options):
    signed = MHE(Planted()).attribute(ONES, signed=True, n_samples=600, seed=0, **options)
    assert signed[SUPPORT].mean() > 0.3 > -0.1 > signed[OPPOSITION].mean()


@pytest.mark.parametrize(
    "options",
    [{"fit": False}, {"fit": False, "gradients": False}, {"preset": "paper", "n_samples": 1500}],
    ids=str,
)
def test_the_standard_error_matches_the_spread_over_seeds(options):
    x = ONES.expand(24, -1, -1, -1)  # without a seed, each copy has chains of its own
    record = MHE(Planted()).explain(x, **options)
    spread = record.attribution.var(0).mean().sqrt()
    assert 0.65 < record.standard_error.square().mean().sqrt() / spread < 1.5


@may_warn(UNFITTED, BASELINE_SUFFICES)
def test_agreement_tells_signal_from_noise():
    def chaotic(x):
        weights = torch.arange(x[0].numel()).sqrt()
        return 2 * ((x.flatten(1) * weights).sum(1, keepdim=True) * torch.tensor([3, 7])).cos()

    assert MHE(Planted()).explain(ONES, seed=0).chain_agreement > 0.8
    with pytest.warns(UserWarning, match="chains disagree"):
        noise = MHE(chaotic).explain(ONES.double(), epsilon=1, seed=0)
    assert noise.chain_agreement < 0.3


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_a_model_that_needs_every_pixel_warns(preset):
    def fragile(x):
        return torch.where((x == 1).flatten(1).all(1), 4.0, Planted()(x)[:, 1] - 9)

    with caught() as texts:
        record = MHE(fragile).explain(ONES, preset=preset, n_samples=600, seed=0)
    assert count(texts, "No smaller image keeps the confidence") == 1
    assert count(texts, "hardly moved") == (preset == "paper")
    assert record.acceptance_rate < 0.01
    assert record.attribution[SUPPORT].mean() > record.attribution[OPPOSITION].mean()


@may_warn(*WEAK_EVIDENCE)
def test_the_paper_preset_warns_when_every_mask_passes():
    with pytest.warns(UserWarning, match="hardly varies"):
        MHE(Planted(bias=20)).attribute(ONES, preset="paper", n_samples=200)


def test_a_blank_image_with_the_same_confidence_warns_once():
    with caught() as texts:
        MHE(Planted(3, 3, 1.2)).attribute(ONES.repeat(3, 1, 1, 1), seed=0)
    assert count(texts, "every mask passes") == 1


def test_channels_last_is_used_only_where_it_works():
    class Net(nn.Module):
        def __init__(self, flatten):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 2, 3, 2))
            self.flatten, self.contiguous = flatten, []

        def forward(self, x):
            self.contiguous.append(x.is_contiguous())
            return 9 * self.flatten(self.body(x))

    maps = []
    for flatten, contiguous in [
        (lambda y: y.flatten(1), False),
        (lambda y: y.view(-1, 18), True),
        (lambda y: y.view(-1, 9).reshape(-1, 18), True),  # which works for one row only
    ]:
        torch.manual_seed(0)
        net = Net(flatten).eval()
        maps.append(MHEe(net).attribute(images(1), n_samples=64, seed=0))
        assert net.contiguous[-1] == contiguous
    assert_close(maps[1:], maps[:2], atol=1e-4, rtol=0)


@may_warn(*WEAK_EVIDENCE)
def test_perturbations_per_eval_caps_the_rows():
    model = Wrapped(TinyViT())
    MHE(model).attribute(images(3), n_samples=64, perturbations_per_eval=2)
    assert max(model.batches) == 6


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        (MHE, {"beta": 0.1}, "preset='fast' does not use beta. Pass preset='paper'"),
        (MHE, {"preset": "paper", "fit": True}, "does not use fit"),
        (MHEe, {"epsilon": 0.1}, "does not use epsilon. Leave it out"),
        (MHE, {"preset": "paper", "gradients": True}, "does not use gradients"),
        (MHE, {"gradients": "no"}, "True or False"),
        (MHE, {"preset": "slow"}, "'fast', 'paper'"),
        (MHE, {"n_samples": 9}, "leaves no step"),
        (MHE, {"preset": "paper", "burn_in": 500}, "leaves no step"),
        (MHE, {"epsilon": float("nan")}, "epsilon must be"),
        (MHE, {"grid_size": (4, 4, 4)}, "one per axis"),
        (MHE, {"grid_size": 1}, "one cell"),
        (MHE, {"feature_mask": torch.zeros(32, 32, dtype=torch.long)}, "one group"),
        (MHE, {"feature_mask": torch.arange(5)}, "does not broadcast"),
        (MHE, {"baselines": torch.zeros(3)}, r"\(1, C, 1, 1\)"),
        (MHE, {"signed": "no"}, "True or False"),
        (MHE, {"seed": 1.5}, "seed must be"),
    ],
)
def test_bad_options(kind, options, words):
    with pytest.raises(ValueError, match=words):
        kind(Planted()).attribute(ONES, **options)
