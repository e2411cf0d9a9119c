"""Models that change, saturate or are shared, and options that are no numbers."""

import copy
import inspect
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import timm
import torch
from captum.attr import NoiseTunnel
from test_contract import CASES
from torch import nn
from torch.testing import assert_close
from toys import Block, Planted, TinyViT, Wrapped, images, may_warn
from warned import ORDER_IGNORED, WEAK_EVIDENCE

import captum_metrics as metrics
from captum_coiba import CoIBA
from captum_common.arguments import Call
from captum_common.batch import Batch
from captum_common.features import make_groups
from captum_metrics._sanity import randomise
from captum_mhe import MHE, fit_confidence
from captum_mhe.baselines import RISE

pytestmark = may_warn(ORDER_IGNORED, *WEAK_EVIDENCE)
X = images(1)


def with_batch_norm():
    model = TinyViT()
    model.embed = nn.Sequential(model.embed, nn.BatchNorm2d(8)).eval()
    return model


@pytest.mark.parametrize(
    "change",
    [lambda m: m.embed[1].running_mean.add_(0.02), lambda m: m.blocks.append(Block(8).eval())],
    ids=["running statistics", "blocks"],
)
def test_a_model_that_changes_between_two_calls(change):
    model = with_batch_norm()
    own, given = CoIBA(model), CoIBA(model).calibrate(images(4))
    own.attribute(X)
    change(model)
    assert torch.equal(own.attribute(X, seed=0), CoIBA(model).attribute(X, seed=0))
    with pytest.raises(ValueError, match="Calibrate again"):
        given.attribute(X)


def test_threads_that_share_an_explainer_get_their_own_maps():
    attribute, batches = partial(CoIBA(TinyViT()).attribute, seed=0), images(8).split(1)
    expected = [*map(attribute, batches)]
    with ThreadPoolExecutor(4) as pool:
        assert_close([*pool.map(attribute, batches)], expected)


def test_a_confidence_of_exactly_one():
    with pytest.warns(UserWarning, match="RISE's map is mostly noise"):
        RISE(Planted(bias=30)).attribute(torch.ones(1, 3, 32, 32), n_samples=64)
    sure = Wrapped(TinyViT(), lambda z: z + torch.tensor([200.0, 0, 0, 0]))
    maps = [CoIBA(model).attribute(X, target=0, seed=0).flatten() for model in (sure, TinyViT())]
    assert torch.stack(maps).corrcoef()[0, 1] > 0.9
    with pytest.warns(UserWarning, match="A confidence of exactly 1"):
        CoIBA(Wrapped(sure, lambda z: z.softmax(1))).attribute(X)


@pytest.mark.parametrize("kind", [MHE, CoIBA])
def test_a_bfloat16_model_behind_a_function(kind):
    half = TinyViT().bfloat16()
    tunnel = NoiseTunnel(kind(lambda x: half(x)))
    found = tunnel.attribute(X.bfloat16(), nt_samples=1, stdevs=0.0, seed=0).flatten()
    expected = kind(half).attribute(X.bfloat16(), seed=0).flatten()
    assert torch.stack([found, expected]).corrcoef()[0, 1] > 0.9


def test_a_numpy_target_under_noise_tunnel_says_what_to_pass():
    with pytest.raises(ValueError, match="pass a list or a tensor"):
        NoiseTunnel(MHE(TinyViT())).attribute(images(), target=np.array([1, 2]), nt_samples=2)


def numeric_options():
    functions = {
        name: (kind(TinyViT()).attribute, (X,), own) for name, (kind, own) in CASES.items()
    }
    for function in (fit_confidence, *(getattr(metrics, name) for name in metrics.__all__)):
        if [*inspect.signature(function).parameters][:3] == [
            "forward_func",
            "inputs",
            "attributions",
        ]:
            functions[function.__name__] = function, (TinyViT(), X, X), {}
    for name, (function, given, own) in functions.items():
        for key, parameter in inspect.signature(function).parameters.items():
            if "float" in str(parameter.annotation) and key not in ("inputs", "levels", "fills"):
                yield pytest.param(partial(function, *given, **own), key, id=f"{name}-{key}")


@pytest.mark.parametrize(("function", "key"), [*numeric_options()])
def test_nan_and_infinity_are_refused_as_options(function, key):
    for value in (np.nan, np.inf):
        with pytest.raises((TypeError, ValueError), match=key.removesuffix("s")):
            function(**{key: value})


def test_the_estimates_for_a_large_feature_mask_stay_small():
    ids = torch.arange(12).view(3, 4).kron(torch.ones(300, 300, dtype=torch.long))
    (groups,) = make_groups(ids, Batch.from_call(Call(torch.zeros(1, 1, 900, 1200)), None))
    values = torch.rand(2, 12)
    assert groups.compact_maps(values)[0].numel() < ids.numel() / 10
    assert torch.equal(groups.full_maps(groups.compact_maps(values)), values[:, None, ids])


def test_road_refuses_a_huge_image():
    x = torch.zeros(1, 1, 2100, 2100)
    with pytest.raises(ValueError, match="2048x2048"):
        metrics.road(lambda x: x[:, 0, 0, :2] + torch.tensor([2, -2]), x, x)


def test_randomising_keeps_layer_scales_switched_on():
    model = timm.create_model("test_vit", init_values=0.5)
    randomised = copy.deepcopy(model)
    randomise(randomised, ["blocks.0.ls1"], seed=0)
    gamma = randomised.blocks[0].ls1.gamma
    assert 0.3 < gamma.std() < 0.7
