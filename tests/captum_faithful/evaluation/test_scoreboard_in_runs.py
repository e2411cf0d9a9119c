"""The controls, and the metrics that run a method again, in an evaluation and its report."""

import numpy as np
import pytest
import torch
from evaluated import toy
from layouts import photos
from PIL import Image
from scipy import stats
from toys import may_warn
from warned import CONSTANT_MAP, WEAK_EVIDENCE

import captum_metrics as m
from captum_faithful import evaluate, load_model, read_image, write_report
from captum_faithful.reporting.tables import required_sample_size
from captum_mhe import MHEe


@may_warn(*WEAK_EVIDENCE, CONSTANT_MAP)
def test_the_defaults_lead_with_relevance_gain_beside_the_controls(tmp_path):
    model, root = toy(), photos(tmp_path / "photos", 3)
    results = evaluate(root, model, "saliency", out=tmp_path / "out", show_progress=False)
    assert results.metrics[0] == "relevance_gain"
    assert list(results.methods) == ["saliency", "random", "centre", "edges", "everything"]
    x = model.preprocess(*(read_image(root / name) for name in results.images))
    expected = m.relevance_gain(model.module, x, m.edges(x))
    assert np.allclose(results.scores("edges", "relevance_gain"), expected, atol=1e-4)
    page = write_report(results).read_text("utf-8")
    assert "<bdi>saliency</bdi> does not clearly beat the control" in page
    alone = evaluate(root, model, "saliency", "relevance_gain", out=tmp_path, controls=False)
    assert list(alone.methods) == ["saliency"]


@may_warn(*WEAK_EVIDENCE)
def test_seed_agreement_is_that_of_the_library(tmp_path):
    model, root = toy(), photos(tmp_path / "photos", 2)
    methods = ["mhe-e:n_samples=48", "saliency"]
    results = evaluate(root, model, methods, "seed_agreement", out=tmp_path, show_progress=False)
    x = model.preprocess(*(read_image(root / name) for name in results.images))
    expected = m.seed_agreement(MHEe(model.module).attribute, x, n_samples=48)
    assert np.allclose(results.scores(methods[0], "seed_agreement"), expected, atol=0.01)
    assert np.allclose(results.scores("saliency", "seed_agreement"), 1)


class Brightness(torch.nn.Module):
    """A class for each of four greys, which counts the pixels that have it."""

    def forward(self, x):
        greys = torch.tensor([0.2, 0.4, 0.6, 0.8]).view(1, 4, 1, 1)
        return 9 * (-(((x[:, :1] - greys) / 0.03) ** 2)).exp().mean((2, 3)) - 1


@may_warn(CONSTANT_MAP)
def test_class_contrast_finds_each_class_in_its_quarter(tmp_path):
    (root := tmp_path / "photos").mkdir()
    for grey in (52, 103, 154, 205):
        Image.new("RGB", (16, 16), (grey,) * 3).save(root / f"{grey}.png")
    model = load_model(Brightness().eval(), size=16, mean=0.0, std=1.0, device="cpu")
    methods = ["saliency", "centre"]
    results = evaluate(root, model, methods, "class_contrast", out=tmp_path, show_progress=False)
    assert np.allclose(results.scores("saliency", "class_contrast"), 1, atol=1e-3)
    assert np.allclose(results.scores("centre", "class_contrast"), 0.25)


def test_the_advised_number_of_images_has_a_power_of_four_in_five():
    n = round(required_sample_size(0.05, 0.1))
    trials = np.random.default_rng(0).normal(0.05, 0.1, (4000, n))
    assert (stats.ttest_1samp(trials, 0, axis=1).pvalue < 0.05).mean() == pytest.approx(
        0.8, abs=0.03
    )
