"""The map lands on the cause in models that pad, crop, branch, or run one encoder twice."""

import pytest
import torch
from colours import GREEN, RED, Around, ColourCNN, ColourViT, mass_in, peaks_in, scene
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import interpolate, pad
from torch.testing import assert_close
from toys import TinyViT, Wrapped, may_warn
from warned import COLLAPSED, ORDER_IGNORED

from captum_coiba import IBA, CoIBA
from captum_coiba.baselines import AttentionRollout, CheferLRP, FullGradPlus, LeGrad, ViTCX
from captum_common.layers.anatomy import Anatomy
from captum_common.layers.frames import Frame, Span
from captum_common.layers.tokens import TokenHints
from captum_common.layers.tracing import named_modules
from captum_faithful.cam import HiResCAM, ScoreCAM

pytestmark = may_warn(ORDER_IGNORED, COLLAPSED)

WIDE_SQUARE = (slice(24, 40), slice(40, 56))
METHODS_AND_NETWORKS = [
    (CoIBA, ColourCNN),
    (IBA, ColourCNN),
    (HiResCAM, ColourCNN),
    (ScoreCAM, ColourCNN),
    (CoIBA, ColourViT),
    (FullGradPlus, ColourViT),
]


def frame_behind(prepare, size, stem):
    model = Around(lambda stem, x: stem(prepare(x)).flatten(1), stem)
    with torch.no_grad():
        anatomy = Anatomy(model, named_modules([model]), (3, *size), TokenHints())
        (site,) = anatomy.sites(anatomy.calls[0])
    return torch.tensor(site.tokens.frame)


@given(
    margins=st.tuples(*[st.sampled_from([-12, -8, 0, 8, 20])] * 4),
    mode=st.sampled_from(["constant", "reflect", "replicate"]),
    stem=st.sampled_from([(3, 1, 1), (7, 2, 3), (4, 4, 0)]),
)
def test_the_frame_is_the_image_as_the_model_crops_and_pads_it(margins, mode, stem):
    left, right, top, bottom = margins

    def prepare(x):
        cropped = pad(x, [min(margin, 0) for margin in margins])
        return pad(cropped, [max(margin, 0) for margin in margins], mode)

    frame = frame_behind(prepare, (48, 64), nn.Conv2d(3, 16, *stem))
    in_pixels = frame * torch.tensor([[48], [64]])
    expected = torch.tensor([[-top, 48 + bottom], [-left, 64 + right]])
    assert_close(in_pixels, expected.float(), atol=1.5, rtol=0)


@pytest.mark.parametrize(
    "prepare", [torch.clone, lambda x: interpolate(x, (80, 80), mode="bilinear"), torch.fliplr]
)
@pytest.mark.parametrize("stem", [(5, 1, 0), (7, 2, 3), (11, 4, 2), (10, 10, 0)])
def test_a_model_that_sees_the_whole_image_has_exactly_that_frame(prepare, stem):
    frame = frame_behind(prepare, (42, 64), nn.Conv2d(3, 16, *stem))
    assert frame.tolist() == [[0, 1], [0, 1]]


def test_a_frames_cells_are_shared_out_by_their_area():
    frame = Frame(down=Span(0, 2), across=Span(0.125, 0.625))
    maps = torch.tensor([[4.0, 8], [100, 100]])[None, None]
    assert frame.on_cells(maps).tolist() == [[[[2, 6, 4, 0]]]]


@pytest.mark.parametrize(("kind", "network"), METHODS_AND_NETWORKS)
def test_an_image_that_is_padded_to_a_square(kind, network):
    model = Around(lambda net, x: net(pad(x, (0, 0, 0, 80))), network())
    x = scene((48, 128), red=WIDE_SQUARE, green=None)
    assert peaks_in(kind(model).attribute(x, target=1), WIDE_SQUARE)
    # Whoever stretches the map of the layer over the image must find the square too.
    on_layer = kind(model).attribute(x, target=1, resolution="layer")
    assert peaks_in(interpolate(on_layer, (48, 128)), WIDE_SQUARE)


@pytest.mark.parametrize(("kind", "network"), METHODS_AND_NETWORKS)
def test_an_image_that_is_cropped_gets_nothing_where_the_model_never_looks(kind, network):
    model = Around(lambda net, x: net(x[..., 32:96]), network())
    attribution = kind(model).attribute(scene((64, 128)), target=1)
    assert peaks_in(attribution, RED)
    assert not attribution[..., :31].any()
    assert not attribution[..., 97:].any()


def test_a_crop_of_the_feature_maps_is_refused():
    model = Around(lambda net, x: net.stages(net.stem(x)[..., 4:-4, 4:-4]).flatten(1), ColourCNN())
    with pytest.raises(ValueError, match=r"crops its feature maps.*MHE"):
        CoIBA(model, output="logits").attribute(scene())


def ensemble(first, second):
    return Around(lambda first, second, x: (first(x) + second(x)) / 2, first, second)


@pytest.mark.parametrize("kinds", [(ColourCNN, ColourCNN), (ColourViT, ColourViT)])
def test_each_branch_of_an_ensemble_shows_its_own_cause(kinds):
    record = CoIBA(ensemble(kinds[0](0), kinds[1](1))).explain(scene(), target=1, seed=0)
    masses = [mass_in(record.attribution, square) for square in (RED, GREEN)]
    assert min(masses) > 0.2
    assert min(masses) > 0.6 * max(masses)
    alone = CoIBA(kinds[0]()).explain(scene(), target=1).layers
    assert record.layers == tuple(f"networks.{n}.{name}" for n in (0, 1) for name in alone)


@pytest.mark.parametrize("order", [1, -1])
def test_a_cnn_beside_a_vit_in_either_order(order):
    cnn = Wrapped(ColourCNN(0), lambda logits: 0.75 * logits)
    vit = Wrapped(ColourViT(1), lambda logits: 12 * logits)  # so that both squares count alike
    model = ensemble(*[cnn, vit][::order])
    attribution = CoIBA(model).attribute(scene(), target=1, seed=0)
    # Each square is a sixteenth of the image.
    assert min(mass_in(attribution, square) for square in (RED, GREEN)) > 0.18


@pytest.mark.parametrize("kind", [IBA, HiResCAM, AttentionRollout, ViTCX])
def test_a_method_of_one_branch_refuses_an_ensemble(kind):
    with pytest.raises(ValueError, match=r"branch of the model goes round.*MHE"):
        kind(ensemble(ColourViT(0), ColourViT(1))).attribute(scene())


def test_a_cam_moves_to_the_stage_from_which_a_skip_connection_starts():
    def with_skip(network, x):
        early = network.stages[:2](network.stem(x))
        late = network.stages[2](early)
        return early.mean((2, 3)) + late.mean((2, 3))

    cam = HiResCAM(Around(with_skip, ColourCNN()), output="logits")
    assert cam.attribute(scene(), target=0, resolution="layer").shape[2:] == (16, 16)


@pytest.mark.parametrize(
    "side_branch",
    [
        lambda x: (x[:, 1] - 9).relu().mean((1, 2)),  # no probe image excites this one
        lambda x: torch.from_numpy(x.detach().numpy()[:, 1, :4].sum((1, 2))),
    ],
)
def test_a_branch_without_layers_is_refused(side_branch):
    model = Around(lambda net, x: net(x) + side_branch(x)[:, None], ColourCNN())
    with pytest.raises(ValueError, match=r"branch of the model goes round.*MHE"):
        CoIBA(model).attribute(scene())


def test_what_takes_only_a_shape_from_the_image_is_no_branch():
    def forward(network, x):
        return network(torch.from_numpy(x.numpy())).type_as(x) + x.new_zeros(len(x), 1)

    network = ColourCNN()
    expected = CoIBA(network).attribute(scene(), seed=0)
    assert_close(CoIBA(Around(forward, network)).attribute(scene(), seed=0), expected)


def test_branches_that_see_different_parts_of_the_image_are_refused():
    model = Around(lambda a, b, x: a(x) + b(x[..., :32]), ColourCNN(0), ColourCNN(1))
    with pytest.raises(ValueError, match=r"different parts of the image.*MHE"):
        CoIBA(model).attribute(scene())


@pytest.mark.parametrize("kind", [CoIBA, HiResCAM, LeGrad, FullGradPlus, CheferLRP])
@pytest.mark.parametrize("image_comes_first", [True, False])
def test_an_encoder_that_also_runs_on_another_image(kind, image_comes_first):
    def compare(encoder, x, other):
        if image_comes_first:
            return encoder(x) * encoder(other)
        return encoder(other) * encoder(x)

    encoder = TinyViT(patch=16)
    x = scene()
    other = scene(green=None).flip(2)
    options = {CoIBA: {"seed": 0}, HiResCAM: {"signed": True}}.get(kind, {})
    twice = kind(Around(compare, encoder)).attribute(x, additional_forward_args=other, **options)
    with torch.no_grad():
        factors = encoder(other)
    once = kind(Around(lambda net, x: net(x) * factors, encoder)).attribute(x, **options)
    assert_close(twice, once, atol=1e-4, rtol=1e-3)
