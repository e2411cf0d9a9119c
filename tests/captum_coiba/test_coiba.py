"""CoIBA and IBA against naive transcriptions of their equations."""

import math

import pytest
import torch
from matplotlib import pyplot
from torch import nn
from torch.nn.functional import cross_entropy, interpolate
from torch.testing import assert_close
from torchvision.transforms.functional import gaussian_blur
from toys import Block, TinyViT, Wrapped, caught, count, images, may_warn
from warned import ORDER_IGNORED

from captum_coiba import IBA, CoIBA
from captum_common.seeding import make_generator

PHOTOS = images(12, seed=5, dtype=torch.float64)
X = images(1, dtype=torch.float64)


def moments(model, layer):
    seen = []
    with layer.register_forward_hook(lambda _, __, out: seen.append(out.detach())):
        model(PHOTOS)
    return seen[0].mean(0), seen[0].std(0).clamp(min=0.01), (seen[0] != 0).double().mean(0) > 0.01


def naive(model, layers, shape, beta=1.0, bound="first", to_lambda=None, cnn=False):
    """Ten iterations of ten whole passes; the information before the last update, in bits."""
    statistics = {layer: moments(model, layer) for layer in layers}
    generators = [make_generator(0, sample) for sample in range(10)]
    a = torch.full(shape, 5.0, dtype=torch.float64, requires_grad=True)
    optimiser, kls = torch.optim.Adam([a], lr=1), []

    def bottleneck(layer, _, r):
        mu, sigma, active = statistics[layer]
        lam = a.sigmoid() if to_lambda is None else to_lambda(a.sigmoid(), r)
        if r.ndim == 4:  # the noise is drawn position by position
            order = r.permute(0, 2, 3, 1).shape[1:]
            eta = torch.stack([torch.randn(order, generator=g) for g in generators])
            eta = eta.permute(0, 3, 1, 2)
        else:
            eta = torch.stack([torch.randn(r.shape[1:], generator=g) for g in generators])
        u, on = (r - mu) / sigma, active if cnn else 1
        kls.append(on * (-(1 - lam).log() + (1 - lam) ** 2 / 2 + (lam * u) ** 2 / 2 - 0.5))
        return on * (lam * r + (1 - lam) * (mu + sigma * eta))

    handles = [layer.register_forward_hook(bottleneck) for layer in layers]
    for _ in range(10):
        kls.clear()
        loss = cross_entropy(model(X.repeat(10, 1, 1, 1)), torch.full((10,), 2))
        bounded = kls if bound == "all" else kls[:1]
        optimiser.zero_grad()
        (loss + beta * sum(kl.mean() for kl in bounded) / len(bounded)).backward()
        optimiser.step()
    for handle in handles:
        handle.remove()
    kl = kls[0][0].detach() / math.log(2)
    return kl.sum(0) if kl.ndim == 3 else kl.sum(1)[1:].view(4, 4)


def paper_bits(explainer, **options):
    explainer.calibrate(PHOTOS)
    return explainer.attribute(X, target=2, preset="paper", resolution="layer", seed=0, **options)


@pytest.mark.parametrize(
    ("construction", "options", "layers"),
    [
        ({}, {}, lambda blocks: [block.norm1 for block in blocks[2:]]),
        ({}, {"bound": "all", "beta": 0.5}, lambda blocks: [block.norm1 for block in blocks[2:]]),
        ({"site": "mlp", "last_block": 3}, {}, lambda blocks: [blocks[2].norm2, blocks[3].norm2]),
        ({"site": "block", "first_block": 0, "last_block": -5}, {}, lambda blocks: blocks[:2]),
    ],
)
def test_coiba_matches_the_equations(construction, options, layers):
    model = TinyViT(depth=6).double()
    ours = paper_bits(CoIBA(model, **construction), internal_batch_size=4, **options)
    expected = naive(model, list(layers(model.blocks)), (17, 1), **options)
    assert_close(ours[0, 0], expected, rtol=1e-4, atol=1e-6)


def test_iba_matches_the_equations_on_a_transformer():
    model = TinyViT(depth=6).double()
    expected = naive(model, [model.blocks[2]], (17, 8), beta=10)
    assert_close(paper_bits(IBA(model))[0, 0], expected, rtol=1e-4, atol=1e-6)


def small_cnn():
    def stage(channels):
        return nn.Sequential(nn.Conv2d(channels, 6, 3, 2, 1), nn.ReLU(inplace=True))

    model = nn.Sequential(stage(3), stage(6), nn.Flatten(), nn.Linear(96, 4)).double().eval()
    with torch.no_grad():
        model[0][0].bias[0] = -99  # a unit that is never active
        model[3].weight *= 20
    return model


def test_iba_matches_the_equations_on_a_cnn():
    model = small_cnn()
    options = {"beta": 10, "cnn": True, "to_lambda": lambda lam, _: gaussian_blur(lam, 5, 1.0)}
    expected = naive(model, [model[0]], (6, 8, 8), **options)
    assert_close(paper_bits(IBA(model))[0, 0], expected, rtol=1e-3, atol=1e-5)


def test_coiba_resizes_lambda_for_layers_on_other_grids():
    def resized(lam, r):
        return interpolate(lam, r.shape[2:], mode="bilinear")

    model = small_cnn()
    expected = naive(model, [model[0], model[1]], (1, 1, 8, 8), to_lambda=resized)
    assert_close(paper_bits(CoIBA(model))[0, 0], expected, rtol=1e-3, atol=1e-5)


@may_warn(ORDER_IGNORED)
def test_the_record_and_the_total_bits():
    model, x = TinyViT(), images(2, (3, 16, 24))
    record = CoIBA(model).explain(x, seed=0)
    assert_close(record.attribution.sum((1, 2, 3)), record.bits.sum((1, 2, 3)))
    upsampled = interpolate(record.bits, (16, 24), mode="bilinear").expand(-1, 3, -1, -1)
    assert_close(record.attribution, upsampled / 48)
    assert_close(record.confidence, model(x).softmax(1).amax(1))
    assert (record.bottleneck_confidence > 0.5 * record.confidence).all()
    assert record.layers == ("blocks.1.norm1", "blocks.2.norm1")
    assert (record.grid_size, record.n_prefix_tokens, record.axes) == ((4, 6), 1, "BTD")
    assert (record.self_calibrated, record.n_calibration_images) == (True, 0)
    assert len(repr(record)) < 200
    figure = record.plot()
    assert f"{record.bottleneck_confidence[0]:.3f}" in figure.axes[2].get_title()
    pyplot.close(figure)


def test_no_work_is_wasted():
    model = TinyViT(depth=6)
    explainer = CoIBA(model).calibrate(images(4))
    rows = {0: [], 2: []}
    for index, seen in rows.items():
        model.blocks[index].mlp.register_forward_hook(lambda _, __, y, s=seen: s.append(len(y)))
    weights_in_graph = []
    model.head.register_forward_hook(lambda m, *_: weights_in_graph.append(m.weight.requires_grad))
    explainer.attribute(images(2), preset="paper")
    assert sum(rows[0]) == 1 + 2  # the check of the statistics, and the clean pass
    assert sum(rows[2]) == 1 + 2 + 9 * 2 * 10
    assert not any(weights_in_graph)


@pytest.mark.parametrize("consume", [list.pop, lambda stash: stash[-1]])
def test_early_blocks_with_side_effects_are_not_skipped(consume):
    class Stashing(Block):
        def forward(self, x):
            stash.append(x.mean((1, 2))[:, None])
            return super().forward(x)

    stash, vit = [], TinyViT().double()
    vit.blocks[0] = Stashing(8).double().eval()
    model = Wrapped(vit, lambda logits: logits * (1 + 9 * consume(stash)))
    layers = [vit.blocks[1].norm1, vit.blocks[2].norm1]
    expected = naive(model, layers, (17, 1))
    assert_close(paper_bits(CoIBA(model, layers))[0, 0], expected, rtol=1e-4, atol=1e-6)


def test_a_users_hook_on_a_skipped_block_acts_once():
    model = TinyViT().double()
    model.blocks[0].register_forward_hook(lambda _, __, output: 2 * output)
    expected = naive(model, [model.blocks[1].norm1, model.blocks[2].norm1], (17, 1))
    assert_close(paper_bits(CoIBA(model))[0, 0], expected, rtol=1e-4, atol=1e-6)


def test_autocast_gives_nearly_the_same_map():
    explainer = CoIBA(TinyViT()).calibrate(images(8))
    with torch.autocast("cpu", torch.bfloat16):
        mixed = explainer.attribute(images(), seed=0)
    full = explainer.attribute(images(), seed=0)
    assert mixed.dtype == torch.float32
    assert torch.corrcoef(torch.stack([mixed.flatten(), full.flatten()]))[0, 1] > 0.9


@may_warn(ORDER_IGNORED)
def test_a_compiled_or_data_parallel_model_gives_the_same_map():
    model = TinyViT()
    compiled = torch.compile(model, backend="eager")
    compiled(images())
    expected = CoIBA(model).attribute(images(), seed=0)
    assert_close(CoIBA(compiled).attribute(images(), seed=0), expected)
    assert_close(CoIBA(nn.DataParallel(model)).attribute(images(), seed=0), expected)


def test_a_large_beta_warns_that_the_confidence_collapsed():
    class Picky(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv2d(3, 3, 4, 4)

        def forward(self, x):
            match = (self.layer(x) - self.wanted).square().mean((1, 2, 3))
            return 4 - 30 * match

    model = Picky().eval()
    model.wanted = model.layer(images(1)).detach()
    explainer = CoIBA(model).calibrate(images(16, seed=1))
    with caught() as low:
        explainer.attribute(images(1), seed=0, preset="paper")
    with caught() as high:
        explainer.attribute(images(1), seed=0, preset="paper", beta=1000)
    assert (count(low, "collapsed"), count(high, "collapsed")) == (0, 1)


@may_warn(ORDER_IGNORED)
def test_the_last_blocks_patches_are_ignored_by_a_class_token_head():
    model = TinyViT()
    with pytest.warns(UserWarning, match="does not depend on the patches"):
        assert not CoIBA(model, model.blocks[-1]).attribute(images()).any()


def test_a_baseline_is_ignored_with_a_warning():
    explainer = CoIBA(TinyViT()).calibrate(images(4))
    with pytest.warns(UserWarning, match="ignores baselines"):
        result = explainer.attribute(images(), 0.5, seed=0)
    with caught() as texts:
        assert torch.equal(result, explainer.attribute(images(), images() * 0, seed=0))
    assert count(texts, "baselines") == 0


@may_warn(ORDER_IGNORED)
def test_errors_name_a_remedy():
    with pytest.raises(ValueError, match="No gradient reaches"):
        CoIBA(Wrapped(TinyViT(), torch.detach)).attribute(images())
    with pytest.raises(ValueError, match="MHE explains volumes"):
        CoIBA(TinyViT()).attribute(torch.ones(1, 1, 4, 4, 4))
    with pytest.raises(TypeError, match="equivalent is n_noise_samples"):
        CoIBA(TinyViT()).attribute(images(), n_samples=5)
    with pytest.raises(TypeError, match=r"Pass it to CoIBA\(...\)"):
        CoIBA(TinyViT()).attribute(images(), site="mlp")
    with pytest.raises(ValueError, match="does not use bound"):
        IBA(TinyViT()).attribute(images(), bound="all")


@may_warn(ORDER_IGNORED)
def test_a_bound_on_all_layers_does_not_hide_a_constant_model():
    with pytest.warns(UserWarning, match="no signal"):
        assert not CoIBA(Wrapped(TinyViT(), lambda z: 0 * z)).attribute(images(), bound="all").any()
