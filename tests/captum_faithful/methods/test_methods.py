"""The table of methods, and running any of them on a loaded model."""

import pytest
import torch
from captum.attr import GradientShap, InputXGradient, IntegratedGradients
from torch.testing import assert_close
from toys import TinyViT, Wrapped, images, may_warn
from warned import ORDER_IGNORED

from captum_coiba import CoIBA
from captum_common.explainer import DropIn
from captum_common.layers.explainer import LayerExplainer
from captum_faithful import load_model, method_names, register_method
from captum_faithful.methods.runner import MethodRunner
from captum_faithful.methods.table import METHODS, parse_variant

X = images(1)


def in_a_dict():
    return Wrapped(TinyViT(), lambda z: {"logits": z})


def run(method, model="python:toys:TinyViT", x=X, seed=0):
    return (
        MethodRunner(
            parse_variant(method), load_model(model, size=16, transform="imagenet", device="cpu")
        )
        .run(x, 2, seed)
        .map
    )


def test_captums_own_methods_take_any_output():
    expected = IntegratedGradients(TinyViT()).attribute(X, target=2, n_steps=9)[0].sum(0).float()
    found = run("integrated-gradients:n_steps=9", "python:test_methods:in_a_dict")
    assert_close(found.float(), expected)


def test_a_users_method_by_name_or_by_module(monkeypatch):
    monkeypatch.setitem(METHODS, "mine", None)  # so that it is gone after the test
    register_method("mine", InputXGradient)
    expected = InputXGradient(TinyViT()).attribute(X.clone().requires_grad_(), 2)[0].sum(0)
    assert "mine" in method_names()
    assert_close(run("mine"), expected)
    assert_close(run("python:captum.attr:InputXGradient"), expected)
    for name in ("mhe", "fullgrad+", "centre", "python"):
        with pytest.raises(ValueError, match="built in"):
            register_method(name, InputXGradient)


class Noisy(GradientShap):
    def attribute(self, inputs, target):
        return super().attribute(inputs, 0 * inputs, stdevs=0.1, target=target)


def test_a_method_without_a_seed_is_seeded_all_the_same():
    state, name = torch.get_rng_state(), "python:test_methods:Noisy"
    assert torch.equal(run(name), run(name))
    assert not torch.equal(run(name), run(name, seed=1))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_random_map_differs_from_image_to_image():
    assert torch.equal(run("random"), run("random"))
    assert not torch.allclose(run("random"), run("random", x=X + 1))


def test_a_cam_is_told_what_the_model_returns():
    model = load_model(
        "python:toys:TinyViT", size=16, transform="imagenet", device="cpu", output="sigmoid"
    )
    explainer = MethodRunner(parse_variant("gradcam:n_prefix_tokens=1,layer=0.10"), model).explainer
    assert (explainer.output, explainer.layer) == ("sigmoid", "0.10")


def test_one_label_for_one_meaning():
    labels = [
        parse_variant(text).label
        for text in (
            "MHE_pro:preset='paper', grid_size=(4, 8)",
            "mhe-pro:grid_size=(4,8),preset=paper",
        )
    ]
    assert labels == ["mhe-pro:grid_size=(4,8),preset=paper"] * 2
    assert parse_variant("Grad-CAM++").label == "gradcam++"
    assert parse_variant("python:a.b:c:d=1").options == {"d": 1}


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("mhe:n_samples=0", "n_samples"),
        ("generic:first_block=7", "no block 7"),
        ("saliency:x=1", "'x'"),
        ("mhe:input_axes=BHWC", "input_axes"),
        ("python:captum.attr:GradientShap", "baselines"),
    ],
)
def test_preparing_finds_bad_options(method, words):
    model = load_model("python:toys:TinyViT", size=16, transform="imagenet", device="cpu")
    with pytest.raises((TypeError, ValueError), match=words):
        MethodRunner(parse_variant(method), model).prepare()


@pytest.mark.parametrize("name", METHODS)
def test_a_row_describes_its_class(name):
    row = METHODS[name]
    kind = row.load()
    assert row.is_drop_in == issubclass(kind, DropIn)
    assert row.has_explain == hasattr(kind, "explain")
    assert ("layers" in row.needs) == issubclass(kind, LayerExplainer)
    assert ("statistics" in row.needs) == hasattr(kind, "calibrate")


@may_warn(ORDER_IGNORED)
def test_a_users_method_that_is_built_on_ours_is_run_as_ours(monkeypatch):
    monkeypatch.setitem(METHODS, "mine", None)
    register_method("mine", lambda model: CoIBA(model, site="mlp"))
    runner = MethodRunner(
        parse_variant("mine"), load_model(TinyViT(), size=16, transform="imagenet", device="cpu")
    )
    assert runner.run(X, 2, seed=0).record.layers[0].endswith("norm2")
    assert_close(run("mine"), run("coiba:site=mlp"))


@pytest.mark.parametrize(
    ("method", "good", "bad"),
    [
        ("mhe", "epsilon=0.2", "epsilon=0"),
        ("rise", "p=0.3", "p=2"),
        ("sobol", "n_designs=8", "n_designs=6"),
    ],
)
def test_a_sampling_methods_options_are_checked_without_the_model(method, good, bad):
    model = load_model("python:toys:TinyViT", size=16, transform="imagenet", device="cpu")
    calls = []
    model.module.register_forward_pre_hook(lambda *_: calls.append(True))
    MethodRunner(parse_variant(f"{method}:{good}"), model).check_options()
    with pytest.raises(ValueError, match=bad.partition("=")[0] + " must be"):
        MethodRunner(parse_variant(f"{method}:{bad}"), model).check_options()
    assert calls == []


def test_another_methods_options_are_checked_without_a_pass_through_the_model():
    model = load_model("python:toys:TinyViT", size=16, transform="imagenet", device="cpu")
    passes = []
    model.module.register_forward_hook(lambda *_: passes.append(True))
    MethodRunner(parse_variant("integrated-gradients:n_steps=9"), model).check_options()
    with pytest.raises(TypeError, match="n_step"):
        MethodRunner(parse_variant("integrated-gradients:n_step=9"), model).check_options()
    assert passes == []
