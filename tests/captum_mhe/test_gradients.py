"""The fast presets with gradients: when they are trusted, and what is made of them."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from toys import NEUTRAL, OPPOSITION, SUPPORT, Planted, TinyViT, Wrapped, images, may_warn, snapshot
from warned import BASELINE_SUFFICES, WEAK_EVIDENCE

from captum_common.features import Grid
from captum_common.score.classes import choose_score
from captum_mhe import MHE, MHEe, MHEPro
from captum_mhe.tone import masks_of_levels

ONES = torch.ones(1, 3, 32, 32)
KINDS = pytest.mark.parametrize("kind", [MHE, MHEe, MHEPro])
BOTH_PATHS = pytest.mark.parametrize("gradients", [True, False])


def without_grad(share):
    with torch.no_grad():
        return share * 1


BLIND_BRANCHES = {
    "detached": lambda share: share.detach(),
    "no_grad": without_grad,
    "numpy": lambda share: torch.from_numpy(share.detach().numpy()),
    "numpy that fails": lambda share: torch.from_numpy(share.numpy()),
    "rounded": lambda share: share.round(),
    "finely rounded": lambda share: (255 * share).round() / 255,
    "thresholded": lambda share: (share > 0.5).float(),
    "thresholded in numpy": lambda share: torch.from_numpy(share.detach().numpy() > 0.5).float(),
}


def two_branches(second_branch):
    def model(x):
        first_share = x[SUPPORT].mean((1, 2, 3))
        second_share = x[OPPOSITION].mean((1, 2, 3))
        return 4 * first_share + 4 * second_branch(second_share) - 5

    return model


def rough_network():
    """Return a network whose gradient predicts long steps as poorly as a real one's does."""
    torch.manual_seed(0)
    layers = []
    for n_channels in (3, 16, 16, 16):
        layers += [nn.Conv2d(n_channels, 16, 3, 1), nn.GroupNorm(1, 16), nn.ReLU()]
    return nn.Sequential(*layers, nn.MaxPool2d(6), nn.Flatten(), nn.Linear(256, 3)).eval()


@KINDS
def test_a_differentiable_model_gets_gradients_and_far_fewer_queries(kind):
    automatic = kind(Planted()).explain(ONES, seed=0)
    forbidden = kind(Planted()).explain(ONES, gradients=False, seed=0)
    assert automatic.used_gradients.tolist() == [True]
    assert forbidden.used_gradients.tolist() == [False]
    assert 5 * automatic.n_queries < forbidden.n_queries
    assert torch.equal(automatic.mask, kind(Planted()).attribute(ONES, gradients=True, seed=0))


def test_gradients_false_never_differentiates():
    def model(x):
        assert not x.requires_grad
        return Planted()(x)

    assert not MHE(model).explain(ONES, gradients=False, seed=0).used_gradients
    assert not MHE(model).explain(ONES, preset="paper", gradients=False, seed=0).used_gradients


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize("name", BLIND_BRANCHES)
def test_a_branch_without_a_gradient_still_shows_or_is_refused(name):
    explainer = MHEe(two_branches(BLIND_BRANCHES[name]))
    record = explainer.explain(ONES, target=1, seed=0)
    assert not record.used_gradients
    assert record.n_queries <= 512
    assert record.mask[OPPOSITION].mean() > 0.5 > 0.1 > record.mask[NEUTRAL].mean()
    with pytest.raises(ValueError, match=r"gradients=True was passed.*Leave gradients out"):
        explainer.attribute(ONES, target=1, gradients=True)


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize("name", ["detached", "rounded", "thresholded", None])
def test_a_blind_branch_is_noticed_beside_a_rough_network(name):
    network = rough_network()
    branch = BLIND_BRANCHES.get(name, lambda share: share)

    def model(x):
        return network(x) + branch(x[SUPPORT].mean((1, 2, 3)))[:, None] * torch.eye(3)[1]

    photos = 1 + images(4, (3, 32, 32))
    record = MHEe(model, "logits").explain(photos, target=1, n_samples=24, seed=0)
    assert record.used_gradients.tolist() == [name is None] * 4


def test_guards_and_borrowed_shapes_are_no_jumps():
    def model(x):
        assert x.isfinite().all()
        labels = torch.arange(32).expand_as(x) + torch.zeros_like(x, dtype=torch.long)
        return Planted()(x + 0 * labels)

    assert MHEe(model).explain(ONES, seed=0).used_gradients


def test_a_score_that_saturates_between_the_input_and_its_baseline_is_trusted():
    def model(x):
        return 6 * (8 * x[SUPPORT].mean((1, 2, 3)) - 3).tanh()

    assert MHEe(model).explain(ONES, target=1, seed=0).used_gradients


def test_each_example_gets_its_own_verdict_and_the_map_that_it_gets_alone():
    def model(x, is_blind):
        share = x[OPPOSITION].mean((1, 2, 3))
        return two_branches(lambda _: torch.where(is_blind, share.detach(), share))(x)

    photos = ONES.double().expand(4, -1, -1, -1)
    is_blind = torch.tensor([False, True, True, False])
    together = MHEe(model).explain(photos, None, 1, is_blind, seed=0)
    assert torch.equal(together.used_gradients, ~is_blind)
    for example in (2, 3):
        alone = MHEe(model).attribute(photos[:1], None, 1, is_blind[[example]], seed=0)
        assert_close(together.mask[[example]], alone)


@may_warn(*WEAK_EVIDENCE)
def test_weights_from_inference_mode_get_values_alone():
    with torch.inference_mode():
        model = TinyViT()
    assert not MHEe(model).explain(images(1), n_samples=40, seed=0).used_gradients
    with pytest.raises(ValueError, match="inference_mode"):
        MHEe(model).attribute(images(1), gradients=True)


@may_warn(*WEAK_EVIDENCE)
def test_groups_get_gradients_also_in_inference_mode():
    with torch.inference_mode():
        ids = torch.arange(1024).view(32, 32) // 64
        record = MHEe(Planted()).explain(ONES.clone(), feature_mask=ids, seed=0)
    assert record.used_gradients
    assert record.signed[0, 0, 4:12].min() > 0 > record.signed[0, 0, 20:28].max()
    assert not record.signed[0, 0, 12:20].any()


def test_a_budget_too_small_for_the_trial_is_spent_on_values():
    with pytest.raises(ValueError, match="leaves no step"):
        MHEe(Planted()).attribute(ONES, n_samples=14, gradients=True)
    record = MHEe(Planted()).explain(ONES, n_samples=14, seed=0)
    assert not record.used_gradients
    assert record.n_queries <= 14


@may_warn(*WEAK_EVIDENCE)
def test_no_weight_gets_a_gradient_and_the_passes_stay_within_their_limit():
    model = Wrapped(TinyViT())
    differentiated = []
    for weight in model.parameters():
        weight.register_hook(differentiated.append)
    before = snapshot(model)
    assert MHE(model).explain(images(3), internal_batch_size=5, seed=0).used_gradients.all()
    assert differentiated == []
    assert max(model.batches) == 5
    assert snapshot(model) == before


@may_warn(*WEAK_EVIDENCE)
def test_noisy_gradients_are_not_smoothed_into_a_flat_map():
    record = MHEe(TinyViT()).explain(images(4), grid_size=4, seed=0)
    assert record.used_gradients.all()
    assert (record.area < 0.7).all()


def test_the_effects_of_a_linear_model_are_its_weights():
    weights = Grid((4, 4), (32, 32)).render(images(1, (16,)))
    explainer = MHEe(lambda x: 0.02 * ((x[:, :1] - 1) * weights).sum((1, 2, 3)) + 2)
    signed = explainer.attribute(ONES, baselines=0.0, target=1, signed=True, seed=0)
    assert torch.stack([signed[0, 0].flatten(), weights.flatten()]).corrcoef()[0, 1] > 0.95


def test_each_class_gets_masks_and_gradients_of_its_own():
    def quarters(x):
        return 8 * nn.functional.avg_pool2d(x.mean(1), 16).flatten(1) - 4

    records = MHE(quarters, "sigmoid").explain_classes(ONES, range(4), seed=0)
    for quarter, record in enumerate(records):
        assert record.used_gradients
        effects = nn.functional.avg_pool2d(record.signed[:, 0], 16).flatten()
        assert effects[quarter] > 0.75 * effects.sum()


def test_a_rival_class_among_many_still_counts_against_the_target():
    def model(x):
        logits = nn.functional.pad(x[SUPPORT].mean((1, 2, 3))[:, None], (0, 99))
        return 10 * logits + 9 * x[OPPOSITION].mean((1, 2, 3))[:, None] * torch.eye(100)[1]

    record = MHE(model).explain(ONES, target=0, seed=0)
    assert record.used_gradients
    assert record.signed[OPPOSITION].mean() < -0.1
    assert record.mask[OPPOSITION].mean() > record.mask[NEUTRAL].mean() + 0.3


def test_a_lead_is_the_logit_less_the_mean_of_its_rivals():
    logits = torch.tensor([[4.0, 1.0, -2.0, 7.0]])
    for output, scores in [("logits", logits), ("probabilities", logits.softmax(1))]:
        reader = choose_score(output, scores, 1).bind(scores, torch.tensor([[0, 2]]))
        assert_close(reader.leads(scores, torch.tensor([0])), torch.tensor([[2.0, -6.0]]))


@may_warn(BASELINE_SUFFICES)
@KINDS
@BOTH_PATHS
def test_a_black_cause_is_found_unless_the_user_hides_with_black(kind, gradients):
    def darkness(x):
        return 3 - 20 * x[SUPPORT].mean((1, 2, 3))

    photo = 0.5 + 0.1 * images(1, (3, 32, 32))
    photo[SUPPORT] = 0
    record = kind(darkness).explain(photo, target=1, gradients=gradients, seed=0)
    assert record.mask[SUPPORT].mean() > 0.8 > 0.1 > record.mask[NEUTRAL].mean()
    assert_close(record.explained_input, photo * record.mask)
    with pytest.warns(UserWarning, match="no signal"):
        assert not kind(darkness).attribute(photo, 0.0, target=1, gradients=False, seed=0).any()


@may_warn(*WEAK_EVIDENCE)
@BOTH_PATHS
def test_a_fill_that_speaks_for_the_target_does_not_put_the_background_into_the_map(gradients):
    def blackness(x):
        return 40 * (-8 * x.square().sum(1)).exp().mean((1, 2)) - 1

    photo = torch.full((1, 3, 32, 32), 0.6)
    photo[SUPPORT] = 0
    mask = MHE(blackness).attribute(photo, target=1, gradients=gradients, fit=False, seed=0)
    assert mask[SUPPORT].max() == 1
    assert mask[SUPPORT].mean() > mask[NEUTRAL].mean() + 0.5


@BOTH_PATHS
def test_a_baseline_that_the_user_gives_is_the_only_fill(gradients):
    seen = []

    def model(x):
        seen.append(x.detach())
        return Planted()(x)

    baseline = torch.tensor([0.0, 0.2, 0.4]).view(1, 3, 1, 1)
    MHEe(model).attribute(ONES, baseline, gradients=gradients, n_samples=100, seed=0)
    kept_shares = (torch.cat(seen) - baseline) / (1 - baseline)
    assert_close(kept_shares, kept_shares[:, :1].expand_as(kept_shares))


def test_gamma_moves_the_threshold_and_leaves_the_background_dark():
    levels = torch.linspace(-20, 8, 281, dtype=torch.float64).view(1, 1, -1)
    for doublings in (-12, 0, 3):
        mask = masks_of_levels(levels, torch.tensor([2.0**doublings]))[0, 0]
        assert (mask.diff() > 0).all()
        assert abs(levels[0, 0, (mask - 0.5).abs().argmin()] - doublings) < 0.2
        assert mask[levels[0, 0] < doublings - 3].max() < 0.01


@BOTH_PATHS
def test_the_fit_takes_in_a_faint_region_and_not_the_background(gradients):
    def model(x):
        return 8 * x[SUPPORT].mean((1, 2, 3)) + 0.8 * x[OPPOSITION].mean((1, 2, 3)) - 8.4

    record = MHE(model).explain(ONES, target=1, gradients=gradients, seed=0)
    assert record.gamma < 1
    assert (record.explained_confidence - record.confidence).abs() <= 0.02
    assert record.mask[OPPOSITION].mean() > 0.8
    assert record.mask.quantile(0.1) < 0.05
