"""The command line beyond classifiers, on toys."""

import csv
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scenes import GREEN, RED, Detector, Encoder, Regressor, assert_found, scene
from torch import nn
from torchvision.transforms.functional import to_pil_image
from toys import Wrapped, may_warn
from warned import WEAK_EVIDENCE

from captum_faithful import Detections, load_model
from captum_faithful.cli import main
from captum_faithful.cli.index import Index
from captum_faithful.cli.parser import parse
from captum_faithful.models import from_timm
from captum_faithful.models.loaded import ModelParts, PerImage
from captum_faithful.models.preprocessing import plain

PLAIN = ["--size", "32", "--mean", "0", "--std", "1", "--device", "cpu"]
pytestmark = may_warn(*WEAK_EVIDENCE)


@pytest.fixture(autouse=True)
def _photos_and_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, image in {"scene": scene(), "green": scene(0, 1), "red": scene(1, 0)}.items():
        to_pil_image(image[0]).save(f"{name}.png")
    mine = {"age": lambda: Wrapped(Regressor(), lambda v: v[:, 0]), "encoder": Encoder}
    monkeypatch.setitem(sys.modules, "mine", SimpleNamespace(**mine, both=Regressor))


def explain(model, *words):
    return main(["explain", "scene.png", "--model", model, *PLAIN, *words])


def saved(name):
    return torch.from_numpy(np.load(f"explanations/{name}.npy"))[None, None]


def test_a_regression(capsys):
    assert explain("python:mine:age", "--scores", "value") == 0
    assert_found(saved("scene.mhe"), RED, GREEN)
    assert "50.000" in capsys.readouterr().out


def test_a_reference_image():
    assert explain("python:mine:encoder", "--similar-to", "green.png", "--method", "mhe-e") == 0
    assert_found(saved("scene.mhe-e"), GREEN, RED)


def test_each_of_several_references_gets_a_map():
    references = "--similar-to", "green.png", "--similar-to", "red.png"
    assert explain("python:mine:encoder", *references, "--method", "mhe-e") == 0
    assert_found(saved("scene.0.mhe-e"), GREEN, RED)
    assert_found(saved("scene.1.mhe-e"), RED, GREEN)


def test_a_lone_prompt_is_explained_however_unlikely_it_is(monkeypatch):
    matcher = Wrapped(Regressor(), lambda values: values[:, :1] / 10 - 9)
    matcher.prompts, matcher.output_kind = ["red"], "sigmoid"
    parts = ModelParts(matcher, plain((32, 32), 32), ["not red", "red"])
    monkeypatch.setattr(from_timm, "from_timm", lambda _: parts)
    assert explain("matcher", "--method", "mhe-e") == 0
    assert_found(saved("scene.mhe-e"), RED, GREEN)


def test_one_class_against_another():
    assert explain("python:mine:both", "--target", "1", "--against", "0", "--method", "mhe-e") == 0
    assert_found(saved("scene.1.not-0.mhe-e"), GREEN, RED)


def test_a_detector_gets_a_map_and_a_panel_for_each_object(monkeypatch):
    parts = ModelParts(Detector(), plain((32, 32), 32), per_image=PerImage(Detections))
    monkeypatch.setattr(from_timm, "from_timm", lambda _: parts)
    assert explain("detector") == 0
    assert_found(saved("scene.0.mhe"), RED, GREEN)
    assert_found(saved("scene.1.mhe"), GREEN, RED)
    with Image.open("explanations/scene.mhe.figure.png") as figure:
        assert figure.width == 3 * 270


def test_another_question_about_one_image_keeps_the_first_answer():
    Path("explanations").mkdir()
    earlier = f"files,image,target,against\n./scene.*,{Path('scene.png').resolve()},,\n"
    Path("explanations/index.csv").write_text(earlier)
    for reference in ("green.png", "red.png", "green.png"):
        words = ["--similar-to", reference, "--method", "mhe-e:n_samples=128,grid_size=4"]
        assert explain("python:mine:encoder", *words) == 0
    label = "mhe-e_grid_size=4,n_samples=128"
    assert_found(saved(f"scene-2.{label}"), GREEN, RED)
    assert_found(saved(f"scene-3.{label}"), RED, GREEN)
    with Path("explanations/index.csv").open(newline="") as file:
        models = [row["model"] for row in csv.DictReader(file)]
    assert ["green.png" in model for model in models] == [False, True, False]


def test_commands_at_once_never_claim_one_name():
    indices = [Index(parse(["explain"])) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        stems = pool.map(lambda n: indices[n].claim([Path(f"{n}/img.png")], ["img"])[0], range(6))
    assert len(set(stems)) == 6


def test_an_image_that_is_its_own_rival_is_skipped_and_a_lead_is_no_confidence(capsys):
    model = ["--model", "python:mine:both", *PLAIN, "--scores", "logits"]
    assert main(["explain", "red.png", "green.png", *model, "--against", "0"]) == 1
    assert [path.name for path in Path("explanations").glob("*.npy")] == ["green.not-0.mhe.npy"]
    printed = capsys.readouterr()
    assert "skipped: red.png" in printed.err
    assert " lead " in printed.out


class Permuted(Regressor):
    def forward(self, x):
        return super().forward(x.permute(0, 3, 1, 2))


def export(model, shape):
    pytest.importorskip("onnxruntime")
    torch.onnx.export(model, (torch.zeros(shape),), "model.onnx", dynamo=False)
    return "onnx:model.onnx"


@may_warn("You are using the legacy TorchScript", "The feature will be removed")
@pytest.mark.parametrize(
    ("toy", "shape"), [(Regressor, (3, 3, 32, 32)), (Permuted, (1, 32, 32, 3))]
)
def test_an_onnx_file_brings_its_size_its_layout_and_its_batch(toy, shape, capsys):
    name = export(toy(), shape)
    assert load_model(name, transform="imagenet", output="value").size == (32, 32)
    assert explain("python:mine:both", "--scores", "value", "--target", "1") == 0
    expected = saved("scene.1.mhe")
    assert explain(name, "--scores", "value", "--target", "1") == 0
    assert torch.allclose(saved("scene.1.mhe"), expected, atol=1e-2)
    assert explain(name, "--method", "coiba") == 2
    assert "Choose a black-box method" in capsys.readouterr().err


@may_warn("You are using the legacy TorchScript", "The feature will be removed")
def test_an_onnx_file_that_takes_no_images_or_is_damaged_is_named(tmp_path):
    with pytest.raises(ValueError, match="must take one batch of float images"):
        load_model(export(nn.Linear(4, 2).eval(), (1, 4)))
    (tmp_path / "model.onnx").write_text("version https://git-lfs")
    with pytest.raises(ValueError, match="cannot load"):
        load_model("onnx:model.onnx")
