"""Inputs as users hold them: any order of axes, a tensor subclass, and further arguments."""

import pytest
import torch
from matplotlib import pyplot
from torch import nn
from torch.testing import assert_close
from toys import TinyViT, images, may_warn
from warned import ORDER_IGNORED, WEAK_EVIDENCE

import captum_metrics as metrics
from captum_coiba import CoIBA
from captum_coiba.baselines import LeGrad
from captum_faithful.cam import GradCAM
from captum_mhe import MHE, MHEe, MHEPro
from captum_mhe.baselines import RISE

FEW = {"n_samples": 96, "grid_size": 4}
FAMILIES = [(MHE, FEW), (CoIBA, {})]


class ChannelsLast(TinyViT):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))


def planted(cause):
    def model(x):
        logit = 8 * x[cause].flatten(1).mean(1) - 4
        return torch.stack([0 * logit, logit], 1)

    return model


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
@pytest.mark.parametrize(
    ("kind", "options"), [*FAMILIES, (RISE, FEW), (LeGrad, {}), (GradCAM, {"signed": True})]
)
def test_channels_last_gives_the_same_map_in_its_own_layout(kind, options):
    x = images(shape=(3, 16, 24), dtype=torch.float64)
    colour = torch.tensor([0.1, -0.2, 0.3]) * (kind in (MHE, RISE))
    expected = kind(TinyViT().double()).attribute(x, colour[:, None, None], seed=0, **options)
    explainer = kind(ChannelsLast().double(), input_axes="BHWC")
    found = explainer.attribute(x.movedim(1, 3), colour, seed=0, **options)
    assert_close(found, expected.movedim(1, 3))


@pytest.mark.parametrize(
    "name", ["dis", "pnn", "insertion", "deletion", "relevance_gain", "average_drop"]
)
def test_metrics_score_channels_last_alike(name):
    x, maps, metric = images(shape=(3, 16, 24)), images(2, (1, 16, 24), 1), getattr(metrics, name)
    found = metric(ChannelsLast(), x.movedim(1, 3), maps.movedim(1, 3), input_axes="BHWC")
    assert_close(found, metric(TinyViT(), x, maps))


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize("kind", [MHE, MHEe, MHEPro])
@pytest.mark.parametrize(
    ("axes", "shape", "cause"),
    [
        ("BTCHW", (8, 3, 16, 16), (slice(None), slice(4, 6), slice(None), slice(8), slice(8, 16))),
        ("BCDHW", (1, 8, 16, 16), (..., slice(4, 6), slice(8), slice(8, 16))),
        ("BCT", (2, 200), (..., slice(120, 150))),
        ("BTC", (200, 2), (slice(None), slice(120, 150))),
    ],
)
def test_a_cause_is_found_in_a_clip_a_volume_and_a_signal(kind, axes, shape, cause):
    x, model = torch.ones(1, *shape), planted(cause)
    record = kind(model, input_axes=axes).explain(x, target=1, seed=0)
    heat = record.attribution
    assert heat.shape == x.shape
    assert heat[cause].max() == heat.max()
    assert heat[cause].mean() > 3 * heat.mean()
    assert metrics.relevance_gain(model, x, heat, target=1, input_axes=axes) > 0.2
    assert len(record.plot().axes) == 4
    pyplot.close("all")


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize(("shape", "axes"), [((16, 16, 3), "BHWC"), ((8, 3, 16, 16), "BTCHW")])
def test_a_shape_that_fits_another_layout_is_refused(shape, axes):
    with pytest.raises(ValueError, match=f'input_axes="{axes}"'):
        MHE(planted((..., slice(4), slice(None)))).attribute(
            torch.ones(1, *shape), n_samples=32, grid_size=2
        )


@pytest.mark.parametrize(("axes", "words"), [("HWC", "must be B"), ("BCT", "names 3 axes")])
def test_axes_that_do_not_fit_are_refused(axes, words):
    with pytest.raises(ValueError, match=words):
        MHE(TinyViT(), input_axes=axes).attribute(images())


@pytest.mark.parametrize("kind", [GradCAM, CoIBA])
def test_methods_that_look_inside_name_those_that_take_volumes(kind):
    model = nn.Sequential(nn.Conv3d(1, 4, 2, 2), nn.AdaptiveAvgPool3d(1), nn.Flatten()).eval()
    with pytest.raises(ValueError, match="MHE"):
        kind(model).attribute(images(1, (1, 8, 8, 8)))


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
@pytest.mark.parametrize(("kind", "options"), FAMILIES)
def test_a_tensor_subclass_gets_the_plain_tensors_map(kind, options):
    class Tagged(torch.Tensor):
        pass

    model = TinyViT()
    tagging = kind(lambda x: model(x).as_subclass(Tagged))
    found = tagging.attribute(images().as_subclass(Tagged), seed=0, **options)
    assert type(found) is torch.Tensor
    assert torch.equal(found, kind(model).attribute(images(), seed=0, **options))


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
@pytest.mark.parametrize(("kind", "options"), FAMILIES)
@pytest.mark.parametrize(("pack", "key"), [(lambda s: {"scale": s}, "scale"), (lambda s: [s], 0)])
def test_tensors_inside_a_dict_or_a_list_follow_their_example(kind, options, pack, key):
    model, scales = TinyViT(), torch.tensor([1.0, -1.0])
    nested = kind(lambda x, more: model(x, more[key]))
    found = nested.attribute(images(), None, 1, pack(scales), seed=0, **options)
    assert torch.equal(found, kind(model).attribute(images(), None, 1, scales, seed=0, **options))


@may_warn(*WEAK_EVIDENCE)
def test_two_images_are_explained_together_or_one_at_a_time():
    def pair(first, second):
        return planted((..., slice(4)))(first) + planted((..., slice(12, 16)))(second)

    x = torch.ones(1, 1, 16, 16)
    options = {"additional_forward_args": (0.5 * x,), "target": 1, "seed": 0}
    of_first = MHE(pair).attribute(x, **options)
    of_second = MHE(lambda second, first: pair(first, second)).attribute(x, **options)
    assert of_first[..., :4].mean() > 5 * of_first[..., 12:].mean()
    assert of_second[..., 12:].mean() > 5 * of_second[..., :4].mean()
    of_first, of_second = MHE(pair, signed=True).attribute((x, x), target=1, seed=0)
    assert of_first[..., :4].mean() > 5 * of_first[..., 12:].abs().mean()
    assert of_second[..., 12:].mean() > 5 * of_second[..., :4].abs().mean()
