"""Real numbers as scores: `output="value"` and `against=`, and what "auto" says of them."""

import pytest
import timm
import torch
from scenes import GREEN, RED, Colours, Detector, Regressor, Segmenter, assert_found, scene
from torch.testing import assert_close
from toys import TinyViT, Wrapped, images, may_warn
from warned import COLLAPSED, ORDER_IGNORED, WEAK_EVIDENCE

import captum_metrics as metrics
from captum_coiba import IBA, CoIBA
from captum_mhe import MHE, MHEe, MHEPro
from captum_mhe.baselines import RISE, Sobol

FEW = {"n_samples": 128, "grid_size": 4}
OURS = [(kind, {**FEW, "preset": p}) for kind in (MHE, MHEe, MHEPro) for p in ("fast", "paper")]
OURS += [(CoIBA, {}), (CoIBA, {"preset": "paper", "n_noise_samples": 2}), (IBA, {})]


class Classifier(Colours):
    """Classes 0 and 1 share the red square; only the green one tells them apart."""

    def forward(self, x):
        red, green = self.squares(x).T
        return torch.stack([8 * red + 2 * green, 8 * red, 4 + 0 * red], 1)


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED, COLLAPSED)
@pytest.mark.parametrize(("kind", "options"), [*OURS, (RISE, FEW), (Sobol, {"n_designs": 4})])
@pytest.mark.parametrize("change", [lambda v: v + 500, lambda v: 1000 * v, lambda v: v / 1000 - 3])
def test_an_offset_or_a_scale_changes_no_map(kind, options, change):
    model, x = TinyViT().double(), images(dtype=torch.float64)
    one, other = (
        kind(m, output="value").attribute(x, target=1, seed=0, **options)
        for m in (model, Wrapped(model, change))
    )
    assert one.std() > 0
    assert_close(one, other, atol=1e-5, rtol=1e-5)


@may_warn(*WEAK_EVIDENCE)
def test_causes_that_cancel_are_both_kept_with_opposite_signs():
    model, x = Wrapped(Regressor(), lambda v: v[:, 0] - v[:, 1]), scene(1, 1)
    record = MHE(model, output="value").explain(x, seed=0)
    assert model(x) == model(0 * x)
    assert record.signed[RED].mean() > 0 > record.signed[GREEN].mean()
    kept = record.attribution
    assert min(kept[RED].mean(), kept[GREEN].mean()) > 2 * kept.mean()
    assert model(kept * x).abs() < 0.05 * 20


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_fit_restores_a_value_in_either_direction(sign):
    model = Wrapped(Regressor(), lambda v: sign * v)
    record = MHE(model, output="value").explain(scene(), target=0, seed=0)
    assert_found(record.attribution, RED, GREEN)
    assert float(record.confidence) == sign * 50
    assert float(record.explained_confidence) == pytest.approx(sign * 50, abs=0.5)


def test_metrics_score_a_value_in_its_own_unit():
    half_of_red = 0.5 * scene()[:, :1]
    half_of_red[..., 0, 0] = 1
    missed = metrics.dis(Regressor(), scene(), half_of_red, target=0, output="value")
    assert float(missed) == pytest.approx(5)


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
@pytest.mark.parametrize(("kind", "options"), [(MHE, FEW), (MHEe, FEW), (MHEPro, {}), (CoIBA, {})])
def test_against_shows_what_parts_two_classes_and_not_what_they_share(kind, options):
    explainer = kind(Classifier())
    record = explainer.explain(scene(), target=0, against=1, seed=0, **options)
    assert_found(record.attribution, GREEN, RED)
    assert float(record.confidence) == pytest.approx(1.8)
    assert_found(explainer.attribute(scene(), target=1, against=2, seed=0, **options), RED, GREEN)


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
@pytest.mark.parametrize(("kind", "options"), OURS)
def test_against_is_per_example_and_the_same_for_probabilities(kind, options):
    model, x = TinyViT().double(), images(dtype=torch.float64)
    options = {"target": 0, "seed": 0, **options}
    both = kind(model).attribute(x, against=torch.tensor([1, 2]), **options)
    alone = kind(Wrapped(model, lambda z: z.softmax(1))).attribute(x[1:], against=-2, **options)
    assert_close(both[1:], alone, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "output", "options", "words"),
    [
        (Classifier(), "auto", {"against": 0}, "very class"),
        (Classifier(), "auto", {"against": 3}, "against.*out of range"),
        (Regressor(), "value", {}, "Say which"),
        (Detector(), "auto", {}, "Detections"),
        (Segmenter(), "auto", {}, "Region"),
        (Colours(), "auto", {}, "Region"),
        (timm.create_model("test_resnet", num_classes=0).eval(), "auto", {}, "Similarity"),
        (Wrapped(Classifier(), lambda z: z.to(torch.int8)), "auto", {}, "Dequantise"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_way_round(model, output, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        MHE(model, output=output).attribute(scene(), **options)


@may_warn(*WEAK_EVIDENCE)
@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Wrapped(Regressor(), lambda v: v[:, 0]), "output='value'"),
        (Wrapped(Classifier(), torch.nn.functional.normalize), "Similarity"),
        (torch.nn.Sequential(Classifier(), torch.nn.Identity()).eval(), "Similarity"),
    ],
)
def test_auto_refuses_what_is_no_classifier(model, words):
    with pytest.raises(ValueError, match=words):
        MHE(model).attribute(scene(), **FEW)
