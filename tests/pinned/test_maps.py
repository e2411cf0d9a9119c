"""Seeded float64 maps of every method, on tiny models."""

import pytest
import torch
from torch import nn
from toys import TinyViT, Wrapped, images, may_warn

from captum_coiba import IBA, CoIBA
from captum_coiba import baselines as rivals
from captum_faithful import cam
from captum_mhe import MHE, MHEe, MHEPro
from captum_mhe.baselines import RISE, Sobol

X = images(2, (3, 12, 16), dtype=torch.float64)
PHOTOS = images(8, (3, 12, 16), seed=5, dtype=torch.float64)
SEGMENTS = torch.arange(12 * 16).view(12, 16) // 20
CHAINS = ("acceptance_rate", "effective_sample_size", "chain_agreement", "unfitted_confidence")
POOR_CHAINS = may_warn("The chains", "No smaller image", "The confidence hardly varies")


def vit():
    return TinyViT(depth=6).double()


def cnn():
    stages = (nn.Sequential(nn.Conv2d(n, 6, 3, 2, 1), nn.ReLU()) for n in (3, 6))
    return Wrapped(nn.Sequential(*stages, nn.Flatten(), nn.Linear(72, 4)).double().eval(), _sharper)


def _sharper(logits):
    return 30 * logits


def linear(scale):
    """The larger the scale, the fewer masks keep the prediction."""
    weights = nn.functional.avg_pool2d(images(3, (3, 14, 18), seed=9), 3, 1).double()
    return lambda x: scale * torch.einsum("bchw,kchw->bk", x, weights)


def some(maps):
    return maps[:, 0, ::2, ::2]


@POOR_CHAINS
@pytest.mark.parametrize(
    ("kind", "scale", "options"),
    [
        *((kind, scale, {}) for kind in (MHE, MHEe, MHEPro) for scale in (0.1, 0.5)),
        (MHE, 0.5, {"n_chains": 1, "n_samples": 1100}),  # the longest burn-in
        (MHE, 0.2, {"n_chains": 2, "n_proposals": 3, "n_samples": 400, "compact": False}),
        (MHE, 0.2, {"proposal": "random", "distance": "target", "n_samples": 400}),
        (MHE, 0.5, {"epsilon": 1e-9, "n_samples": 400}),  # nothing is recorded
        (MHEe, 0.2, {"proposal": "random", "n_samples": 400, "baselines": 0.5, "target": 1}),
        (MHEPro, 0.2, {"feature_mask": SEGMENTS, "n_samples": 800}),
    ],
)
def test_the_paper_presets_of_mhe(kind, scale, options, check_numbers):
    record = kind(linear(scale)).explain(X, preset="paper", seed=0, **options)
    found = {name: getattr(record, name) for name in (*CHAINS, "confidence", "n_queries")}
    found |= {"map": some(record.attribution), "error": some(record.standard_error)}
    if not options:
        check_numbers("paper", f"{kind.__name__} {scale} signed", {"map": some(record.signed)})
    check_numbers("paper", f"{kind.__name__} {scale} {' '.join(options)}", found)


@POOR_CHAINS
@pytest.mark.parametrize("kind", [MHE, MHEe, MHEPro])
@pytest.mark.parametrize("gradients", [True, False])
def test_the_fast_presets_of_mhe(kind, gradients, check_numbers):
    options = {} if kind is MHEe else {"fit": False}
    record = kind(linear(0.2)).explain(X, gradients=gradients, seed=0, **options)
    found = {name: getattr(record, name) for name in CHAINS}
    found |= {name: some(getattr(record, name)) for name in ("mask", "signed", "standard_error")}
    check_numbers("fast-mhe", f"{kind.__name__} gradients={gradients}", found)


@may_warn("The model gives the same answer", "The confidence collapsed")
@pytest.mark.parametrize("preset", ["paper", "fast"])
@pytest.mark.parametrize(
    ("kind", "model", "photos", "options"),
    [
        *((kind, model, PHOTOS, {}) for kind in (CoIBA, IBA) for model in (vit, cnn)),
        (CoIBA, vit, PHOTOS, {"bound": "all"}),
        (CoIBA, vit, None, {}),
    ],
)
def test_the_bottlenecks(preset, kind, model, photos, options, check_numbers):
    explainer = kind(model()) if photos is None else kind(model()).calibrate(photos)
    record = explainer.explain(X, preset=preset, seed=0, **options)
    names = ("bits", "kept", "confidence", "bottleneck_confidence")
    found = {name: getattr(record, name) for name in names} | {"map": some(record.attribution)}
    label = f"{kind.__name__} {model.__name__} {photos is None} {' '.join(options)}"
    is_promised = preset == "paper" and photos is not None
    if not is_promised:
        label += f" {preset}"
    check_numbers("paper" if is_promised else "fast-coiba", label, found, tolerance=1e-4)


@pytest.mark.parametrize(
    "kind",
    [RISE, Sobol, *(getattr(module, name) for module in (rivals, cam) for name in module.__all__)],
)
def test_the_rivals(kind, check_numbers):
    options = {"signed": True} if kind.__name__ in cam.__all__ else {}
    model = linear(0.2) if kind in (RISE, Sobol) else vit()
    maps = kind(model).attribute(X, target=[1, 2], seed=0, **options)
    check_numbers("rivals", kind.__name__, {"map": some(maps)}, tolerance=1e-4)
