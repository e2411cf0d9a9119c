"""An evaluation works on batches, and no result shows it."""

import numpy as np
import pytest
import torch
from captum.attr import Saliency
from evaluated import METHODS, METRICS, TOY_RUN, table, toy
from layouts import photos
from PIL import Image
from toys import TinyViT, Wrapped, may_warn
from warned import FAILURES, FIRST_SEEN, ORDER_IGNORED

from captum_faithful import evaluate, load_model, register_method
from captum_faithful.cli import main
from captum_faithful.evaluation.database import connected
from captum_faithful.evaluation.results import read_problems
from captum_faithful.methods import table as method_table

pytestmark = may_warn(ORDER_IGNORED, FAILURES, FIRST_SEEN)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setitem(method_table.METHODS, "mine", None)  # so that it is gone after the test
    Image.new("RGB", (20, 20), "white").save(photos(tmp_path / "photos", 10) / "white.png")
    return tmp_path / "photos"


def is_white(x):
    return x.flatten(1).mean(1) > 2


def test_scores_depend_on_neither_the_batch_size_nor_the_decoders(folder, tmp_path):
    def scores(name, **options):
        methods = [*METHODS, "saliency", "gradcam"]
        return table(evaluate(folder, toy(), methods, METRICS, out=tmp_path / name, **options))

    usual = scores("usual")
    assert np.array_equal(scores("ahead", decoders=1), usual, equal_nan=True)
    # Rounding may order a plain image's tied pixels otherwise.
    assert np.isclose(scores("single", batch_size=1), usual, 0, 2e-3, equal_nan=True).mean() > 0.98


@pytest.mark.parametrize(("takes_batches", "sizes"), [(False, {1}), (True, {1, 3, 8})])
def test_a_users_method_gets_batches_if_it_says_so(takes_batches, sizes, folder, tmp_path):
    seen = set()

    class Counting(Saliency):
        def attribute(self, inputs, target):
            seen.add(len(inputs))  # the trial before the run has one
            return super().attribute(inputs, target)

    register_method("mine", Counting, takes_batches=takes_batches)
    results = evaluate(folder, toy(), ["mine", "saliency"], "dis", out=tmp_path)
    assert seen == sizes
    np.testing.assert_allclose(*table(results).T[0], atol=1e-5)


def test_only_the_culprit_of_a_batch_fails(folder, tmp_path):
    class Touchy(Saliency):
        def attribute(self, inputs, target):
            if is_white(inputs).any():
                raise ValueError("Too bright.")
            return super().attribute(inputs, target)

    register_method("mine", Touchy, takes_batches=True)
    results = evaluate(folder, toy(), "mine", "dis", out=tmp_path)
    assert [(f.image, f.message) for f in results.failures] == [("white.png", "Too bright.")]
    assert np.isfinite(results.scores("mine", "dis")).sum() == 10


def test_an_image_that_gives_nan_spares_its_batch(folder, tmp_path):
    class Blinded(Wrapped):
        def forward(self, x):
            return self.model(x).masked_fill(is_white(x)[:, None], torch.nan)

    model = load_model(Blinded(TinyViT()), size=16, transform="imagenet", device="cpu")
    results = evaluate(folder, model, "saliency", "area", out=tmp_path)
    assert [failure.image for failure in results.failures] == ["white.png"]


def test_a_warning_goes_to_the_images_that_it_is_about(folder, tmp_path):
    class Flat(Saliency):
        def attribute(self, inputs, target):
            return torch.where(is_white(inputs).view(-1, 1, 1, 1), 1.0, inputs.abs())

    register_method("mine", Flat, takes_batches=True)
    results = evaluate(folder, toy(), "mine", "dis", out=tmp_path)
    with connected(results.path) as db:
        said = read_problems(db, "warning")
        assert [image for image, *_, text in said if "constant map" in text] == ["white.png"]


def test_a_run_keeps_its_dtype(folder, tmp_path, capsys):
    def command(out, *more):
        words = [
            "evaluate",
            folder,
            "--out",
            tmp_path / out,
            *TOY_RUN,
            "--method",
            "saliency",
            *more,
        ]
        return main([*map(str, words), "--metric", "dis"])

    assert command("half", "--dtype", "bfloat16") == 0
    assert command("half") == 2
    assert "bfloat16" in capsys.readouterr().err
