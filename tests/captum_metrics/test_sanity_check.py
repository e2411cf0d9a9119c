"""The parameter randomisation test, SSIM, and grouping by confidence."""

from types import SimpleNamespace

import pytest
import torch
from architectures import small_resnet
from captum.attr import Saliency
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import structural_similarity
from torch.testing import assert_close
from toys import TinyViT, images, may_warn, snapshot
from warned import ORDER_IGNORED

import captum_metrics as m
from captum_coiba import CoIBA
from captum_coiba.baselines import AttentionRollout
from captum_common.maps import min_max

STAGES = ["head", "blocks.2", "blocks.1", "blocks.0", "input"]


@pytest.mark.parametrize("shape", [(1, 14, 23), (1, 11, 12, 13)])
@given(seed=st.integers(0, 99))
def test_ssim_agrees_with_scikit_image(shape, seed):
    one = images(2, shape, seed, torch.float64)
    other = one + images(2, shape, seed + 1, torch.float64)
    found = m.ssim(one, 100 * other)
    for score, a, b in zip(found, min_max(one).numpy(), min_max(other).numpy(), strict=True):
        expected = structural_similarity(a[0], b[0], gaussian_weights=True, data_range=1)
        assert score == pytest.approx(expected)
    assert_close(m.ssim(one, one), torch.ones(2).double())


def spied_on(model, **options):
    """For each stage, the names of the changed weights, and the classes asked for."""
    changed, targets, trained = [], [], model.state_dict()

    def make(copy):
        changed.append({k for k, v in copy.state_dict().items() if not torch.equal(v, trained[k])})
        return SimpleNamespace(attribute=lambda x, target: targets.append(target) or x)

    assert (m.sanity_check(make, model, images(), **options) > 0.9999).all()
    return changed, targets


def test_which_weights_each_stage_randomises():
    model = TinyViT()
    for tensor in model.state_dict().values():
        tensor += 1
    before, weights = snapshot(model), {name for name, _ in model.named_parameters()}

    def under(*prefixes):
        return {name for name in weights if name.startswith(prefixes)}

    groups = [("head", "norm"), ("blocks.2",), ("blocks.1",), ("blocks.0",), ("embed", "prefix")]
    assert m.sanity_check_layers(model, images()) == STAGES
    changed, targets = spied_on(model, mode="independent")
    assert changed == [set(), *(under(*group) for group in groups)]
    assert targets == model(images()).argmax(1).tolist() * 6
    assert spied_on(model)[0] == [under(*sum(groups[:n], ())) for n in range(6)]
    layers = [model.blocks[1].attn, "blocks.2.mlp"]
    assert spied_on(model, layers=layers, mode="independent")[0][1] == under("blocks.1.attn")
    assert spied_on(model, layers=layers)[0][2] == under("blocks.2.mlp", "norm", "head")
    assert snapshot(model) == before


def test_a_cnn_goes_by_its_stages():
    found = m.sanity_check_layers(small_resnet().eval(), images(1, (3, 64, 64)))
    assert found[:3] == ["head", "layer4", "layer3"]


def test_rollout_cannot_react_to_the_head_but_a_gradient_does():
    rollout, saliency = (
        m.sanity_check(k, TinyViT(), images()) for k in (AttentionRollout, Saliency)
    )
    assert_close(rollout[:, 0], torch.ones(2))
    assert (rollout[:, -1] < 0.8).all()
    assert (saliency[:, 0] < 0.95).all()


@may_warn(ORDER_IGNORED)
def test_a_random_explainer_is_seeded_whatever_its_batch():
    model, x, state = TinyViT().double(), images(dtype=torch.float64), torch.get_rng_state()
    options = {"layers": ["blocks.1"], "options": {"n_updates": 2}, "target": 1}
    both = m.sanity_check(CoIBA, model, x, torch.tensor([1.0, 2.0]), **options)
    assert_close(m.sanity_check(CoIBA, model, x[1:], 2.0, **options), both[1:])
    assert torch.equal(torch.get_rng_state(), state)


def test_bad_layers_and_models():
    with pytest.raises(ValueError, match="no weights in 'drop'"):
        m.sanity_check(Saliency, TinyViT(), images(), layers=["drop"])
    model = TinyViT()
    with pytest.raises(ValueError, match="not the copy"):
        m.sanity_check(lambda _: Saliency(model), model, images(), layers=model.head)
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        m.sanity_check(Saliency, TinyViT().forward, images())


def test_grouping_by_hand():
    groups = m.group_by_confidence([1, 3, 5, torch.nan, 7], [0, 0.19, 0.2, 0.5, 1])
    assert groups.counts.tolist() == [2, 1, 0, 0, 1]
    assert groups.means.nan_to_num(-1).tolist() == [2, 5, -1, -1, 7]
    assert groups.standard_errors.nan_to_num(-1).tolist() == [1, -1, -1, -1, -1]
    with pytest.raises(ValueError, match="softmax"):
        m.group_by_confidence([1.0], [7.5])
