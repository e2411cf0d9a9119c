"""Finding layers, prefix tokens, grids and axis orders."""

import numpy as np
import pytest
import torch
from architectures import ARCHITECTURES
from torch import nn
from torch.testing import assert_close
from toys import Block, TinyViT, Wrapped, images, may_warn
from warned import COLLAPSED, ORDER_IGNORED, TRAINING_MODE

from captum_coiba import IBA, CoIBA


def plant(size, grid, place):
    """Nearly blank images, and one more with a pattern on the token at `place`."""
    blanks = 0.3 + 0.05 * images(9, (3, *size))
    rows, columns = (
        slice(i * n // g, (i + 1) * n // g) for i, n, g in zip(place, size, grid, strict=True)
    )
    x = blanks[:1].clone()
    x[..., rows, columns] += 0.4 * torch.randn_like(x[..., rows, columns])
    return blanks[1:], x


class Detector(nn.Module):
    """A user's wrapper whose one logit is 4 with the pattern and -4 without.

    It reads the layer's output where the pattern changes it, and so knows nothing of its layout.
    """

    def __init__(self, model, layer, blanks, x):
        super().__init__()
        self.model = model
        self.name = next(name for name, _ in model.named_modules() if name.endswith(layer))
        with torch.no_grad():
            self.blank = self.read(blanks).mean(0)
            change = self.read(x)[0] - self.blank
        self.direction = change**3 / (change**4).sum()

    def read(self, x):
        seen, layer = [], self.model.get_submodule(self.name)
        with layer.register_forward_hook(lambda _, __, output: seen.append(output)):
            self.model(x)
        return seen[0].flatten(1)

    def forward(self, x):
        return 8 * (self.read(x) - self.blank) @ self.direction - 4


def peak(record):
    return divmod(int(record.bits.argmax()), record.grid_size[1])


@may_warn(COLLAPSED)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_map_lands_on_the_planted_token(name):
    architecture = ARCHITECTURES[name]
    model = architecture.build().eval()
    if name == "timm SwinV2":  # its norms start at zero, which switches the blocks off
        for norm in model.modules():
            if isinstance(norm, nn.LayerNorm):
                nn.init.ones_(norm.weight)
    blanks, x = plant(architecture.size, architecture.grid, (1, 4))
    explainer = CoIBA(Detector(model, architecture.first_layer, blanks, x)).calibrate(blanks)
    record = explainer.explain(x, seed=0)
    assert record.layers[0].endswith(architecture.first_layer)
    assert len(record.layers) == architecture.n_layers
    assert (record.grid_size, record.n_prefix_tokens) == (architecture.grid, architecture.n_prefix)
    if name not in ("timm ResNet", "timm ConvNeXt", "timm SwinV2"):
        assert peak(record) == (1, 4)
    assert np.abs(np.subtract(peak(record), (1, 4))).max() <= 1  # those have mixed neighbours
    row, column = divmod(int(record.attribution[0, 0].argmax()), x.shape[-1])
    cell = x.shape[-1] // architecture.grid[1]
    assert (row // cell, column // cell) == peak(record)
    assert next(iter(explainer._plans.values())).skippable, "the early blocks are replayed"


@may_warn(COLLAPSED)
@pytest.mark.parametrize("n_prefix", [0, 2, 5])
@pytest.mark.parametrize("kind", [CoIBA, IBA])
def test_a_wide_image_with_prefix_tokens(kind, n_prefix):
    blanks, x = plant((16, 64), (2, 8), (1, 5))
    layer = "blocks.1.norm1" if kind is CoIBA else "blocks.1"
    model = Detector(TinyViT(patch=8, n_prefix=n_prefix), layer, blanks, x)
    record = kind(model).calibrate(blanks).explain(x, seed=0)
    assert (record.grid_size, record.n_prefix_tokens, peak(record)) == ((2, 8), n_prefix, (1, 5))


class NoConvolution(nn.Module):
    """Patches through a linear layer, with extra tokens that may come last or read the image."""

    def __init__(self, patch, extra):
        super().__init__()
        self.patch, self.extra = patch, extra
        self.embed = nn.Linear(3 * patch[0] * patch[1], 8)
        self.blocks = nn.ModuleList(Block(8) for _ in range(3))
        self.eval()

    def forward(self, x):
        tokens = self.extra(self.embed(nn.functional.unfold(x, self.patch, stride=self.patch).mT))
        for block in self.blocks:
            tokens = block(tokens)
        return tokens.mean(1)


@pytest.mark.parametrize(
    ("extra", "n_prefix"),
    [
        (lambda t: nn.functional.pad(t, (0, 0, 1, 3), value=0.5), 1),
        (lambda t: torch.cat([0.01 * t.mean(1, keepdim=True) + torch.arange(8), t], 1), 1),
    ],
)
def test_a_model_without_a_convolution(extra, n_prefix):
    blanks, x = plant((16, 64), (2, 8), (0, 6))
    explainer = CoIBA(Detector(NoConvolution((8, 8), extra), "1.norm1", blanks, x)).calibrate(
        blanks
    )
    record = explainer.explain(x, seed=0)
    assert (record.grid_size, record.n_prefix_tokens, peak(record)) == ((2, 8), n_prefix, (0, 6))


def test_patches_need_not_be_square():
    blanks, x = plant((16, 80), (2, 5), (1, 2))
    model = Detector(NoConvolution((8, 16), lambda tokens: tokens), "1.norm1", blanks, x)
    for hints in ({}, {"grid_size": (2, 5)}):
        assert peak(CoIBA(model, **hints).calibrate(blanks).explain(x, seed=0)) == (1, 2)
    with pytest.raises(ValueError, match="10 tokens, too few"):
        CoIBA(model, grid_size=(3, 5)).attribute(x)


@may_warn(ORDER_IGNORED, COLLAPSED)
@pytest.mark.parametrize("twin", [{"batch_first": False}, {"as_tuple": True}])
@pytest.mark.parametrize("site", ["attention", "block"])
def test_twins_give_the_same_map_even_with_as_many_images_as_tokens(twin, site):
    x = images(5, (3, 8, 8), dtype=torch.float64)
    one, other = (CoIBA(TinyViT(**options).double(), site=site) for options in ({}, twin))
    assert_close(other.attribute(x, seed=0), one.attribute(x, seed=0))


@may_warn(ORDER_IGNORED)
def test_every_way_to_name_layers_gives_the_same_map():
    model = TinyViT()
    expected = CoIBA(model, site="block").attribute(images(), seed=0)
    for layer in [
        model.blocks[1:],
        nn.ModuleList(model.blocks[1:]),
        [model.blocks[2], model.blocks[1]],
        ["blocks.1", "blocks.2"],
    ]:
        assert torch.equal(CoIBA(Wrapped(model), layer).attribute(images(), seed=0), expected)


@may_warn(ORDER_IGNORED)
def test_a_function_that_hides_its_model():
    class Hidden:
        model = TinyViT()

    def forward(x):
        return Hidden.model(x)

    expected = CoIBA(Hidden.model, site="block").attribute(images(), seed=0)
    for options in (
        {"model": Hidden.model, "site": "block"},
        {"layer": Hidden.model.blocks[1:]},
    ):
        assert_close(CoIBA(forward, **options).attribute(images(), seed=0), expected)
    with pytest.raises(ValueError, match="model="):
        CoIBA(forward).attribute(images())


@may_warn(TRAINING_MODE)
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layer": nn.LayerNorm(8)}, "never ran.*Likely layers:.*'blocks.2.norm1'"),
        ({"layer": "blocks.9"}, "No modules are named"),
        ({"layer": "norm1"}, "3 modules are named"),
        ({"layer": "head"}, "no positions"),
        ({"layer": "head", "site": "mlp"}, "not both"),
        ({"first_block": 3}, "0 to 2"),
        ({"first_block": 2, "last_block": 1}, "before the first"),
        ({"axes": "BHWD"}, "which is not BHWD"),
    ],
)
def test_bad_layers(options, words):
    with pytest.raises(ValueError, match=words):
        CoIBA(TinyViT(), **options).attribute(images())


def test_an_unknown_model_lists_likely_layers():
    mixed = [nn.Flatten(), nn.Linear(768, 128), nn.Unflatten(1, (16, 8))]
    model = nn.Sequential(*mixed, nn.Flatten(), nn.Linear(128, 2)).eval()
    with pytest.raises(ValueError, match=r"no layer whose tokens have a place.*'2' \(1, 16, 8\)"):
        CoIBA(model).attribute(images())


@may_warn(TRAINING_MODE)
def test_a_layer_that_has_since_been_replaced_is_an_error():
    model = TinyViT()
    explainer = CoIBA(model).calibrate(images())
    model.blocks[1].norm1 = nn.Identity()
    with pytest.raises(ValueError, match="Calibrate again"):
        explainer.attribute(images())


@may_warn(ORDER_IGNORED)
def test_attentions_that_hold_their_own_norms_are_the_blocks():
    class Attention(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x).mean(1, keepdim=True)

    stack = [Attention(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(3)]
    model = TinyViT(n_prefix=0)
    model.blocks = nn.Sequential(nn.Sequential(*stack, nn.LayerNorm(8))).eval()
    model.blocks[0].as_tuple = False
    assert CoIBA(model).explain(images()).layers == ("blocks.0.1.0", "blocks.0.2.0")


@may_warn(ORDER_IGNORED)
def test_gradient_checkpointing_is_set_aside_for_the_call():
    model, x = ARCHITECTURES["timm ViT"].build().eval(), images(1, (3, 32, 64))
    expected = CoIBA(model).attribute(x, seed=0)
    model.set_grad_checkpointing()
    assert torch.equal(CoIBA(model).attribute(x, seed=0), expected)
    assert model.grad_checkpointing
