"""The code in the README and the manual runs as printed, with toys for its models and folders."""

import importlib
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import scenes
import torch
from architectures import tiny_clip
from evaluated import with_classes
from layouts import funnybirds, kaggle
from matplotlib import pyplot
from texts import Associations, Words
from torchvision import transforms
from torchvision.transforms.functional import to_pil_image
from toys import images, may_warn
from warned import FIRST_SEEN, ORDER_IGNORED, WEAK_EVIDENCE

from captum_faithful import Answer, Detections, sample_photo
from captum_faithful.cli import main
from captum_faithful.cli.parser import parse
from captum_faithful.datasets.imagenet import imagenet_classes
from captum_faithful.evaluation.metric_table import METRICS
from captum_faithful.methods.table import METHODS
from captum_faithful.models import from_libraries, from_timm
from captum_faithful.models.loaded import ModelParts, PerImage
from captum_faithful.models.preprocessing import Normalisation, plain

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
PAGES_WITH_CODE = [
    pytest.param(name, marks=[pytest.mark.real_model] if "from_pretrained" in text else [])
    for name, text in sorted(PAGES.items())
    if BLOCK.search(text)
]
CLASS_NAMES = ["cat", "dog", "fox", "hare"]


def toy_from_timm(request):
    if request.n_classes:
        return ModelParts(with_classes(request.n_classes), plain((16, 16), 16))
    names = [entry.name for entry in imagenet_classes().values()]
    return ModelParts(with_classes(1000), plain((16, 16), 16), names)


def toy_from_hub(request):
    """A toy with the task of the model that the manual names."""
    unnormalised = plain((32, 32), 32, normalisation=Normalisation(mean=(0.0,), std=(1.0,)))
    if "detr" in request.name:
        return ModelParts(scenes.Detector(), unnormalised, per_image=PerImage(Detections))
    if "siglip" in request.name:
        return ModelParts(scenes.Clip(), unnormalised, tokenizer=lambda _: torch.arange(1))
    if "dinov2" in request.name:
        return ModelParts(scenes.Encoder(), unnormalised)
    processor = scenes.processor()
    per_image = PerImage(lambda vlm, image: Answer(vlm, processor, image, *request.prompts))
    return ModelParts(scenes.Speaker(), unnormalised, tokenizer=processor, per_image=per_image)


def toy_yolo(images, **_):
    return [
        SimpleNamespace(
            boxes=SimpleNamespace(xyxy=found["boxes"], cls=found["labels"], conf=found["scores"])
        )
        for found in scenes.Detector()(images)
    ]


def write_files(folder):
    """Write the photos, data sets and weights that the pages take for granted."""
    shutil.copytree(sample_photo().parent, folder / "photos")
    for name in ("dog.jpg", "photo.jpg"):
        shutil.copy(sample_photo(), folder / name)
    shutil.copy(ROOT / "docs/images/watermark.png", folder)
    (folder / "val").mkdir()
    for number, pixels in enumerate(images(6)):
        to_pil_image(pixels.sigmoid()).save(folder / f"val/{number}.png")
    kaggle(folder / "imagenet")
    funnybirds(folder / "FunnyBirds")
    (folder / "names.txt").write_text("\n".join(CLASS_NAMES))
    torch.save(with_classes(4).state_dict(), folder / "best.pt")


def write_onnx_file():
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 224), torch.nn.Flatten()).eval()
    torch.onnx.export(network, (torch.zeros(1, 3, 224, 224),), "model.onnx", dynamo=False)


@pytest.fixture
def surroundings(tmp_path, monkeypatch):
    """The files, modules and names that the pages take for granted."""
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path)
    # The pages register these, and they must be gone after the test.
    monkeypatch.setitem(METHODS, "input-x-gradient", None)
    monkeypatch.setitem(METHODS, "squared-gradient", None)
    monkeypatch.setitem(METRICS, "kept", None)
    monkeypatch.setattr(from_timm, "from_timm", toy_from_timm)
    monkeypatch.setattr(from_libraries, "from_transformers", toy_from_hub)
    birds = SimpleNamespace(model=lambda: with_classes(3, patch=32))
    mine = SimpleNamespace(
        build=lambda: with_classes(4),
        age=lambda: with_classes(1),
        val_transform=transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor()]),
    )
    monkeypatch.setitem(sys.modules, "birds", birds)
    monkeypatch.setitem(sys.modules, "mine", mine)
    yield {
        "model": with_classes(1000),
        "network": with_classes(4),
        "retrained_network": with_classes(4),
        "bird_model": with_classes(3),
        "clip": tiny_clip((16, 16)),
        "images": images(),
        "photos": images(4, seed=1),
        "labels": torch.tensor([281, 207]),
        "attributions": images(seed=2),
        "boxes": [torch.tensor([[0, 0, 8, 8]])] * 2,
        "image": scenes.scene(),
        "detector": scenes.Detector(),
        "yolo": toy_yolo,
        "encoder": scenes.Encoder(),
        "references": scenes.scene(9, 0),
        "tokenizer": None,
        "vlm": scenes.Speaker(),
        "processor": scenes.processor(),
        "segmenter": scenes.Segmenter(),
        "mask": scenes.half(0),
        "regressor": scenes.Regressor(),
        "video_model": lambda clips: 6 * scenes.Colours().squares(clips[:, 1]),
        "clips": scenes.scene().expand(1, 4, -1, -1, -1),
        "net": lambda rows: 3 * rows[:, :2],
        "rows": torch.rand(2, 4),
        "column_names": ["age", "fare", "male", "female"],
        "vqa": lambda image, ids: 3 * image[:, :2, 0, 0] + (ids[:, 1:3] > 0),
        "llm": Associations(),
        "llm_tokenizer": Words(),
    }
    pyplot.close("all")


def run_command(line):
    words = shlex.split(line, comments=True)
    if words == ["python3", "dev.py", "test"]:
        return  # That command is what runs this test.
    if words == ["python3", "dev.py", "demo"]:
        _, (command,) = runpy.run_path(ROOT / "dev.py")["TASKS"]["demo"]
        words = command.split()
    program, *arguments = words
    assert program == "captum-faithful", line
    if "onnx:model.onnx" in arguments:
        write_onnx_file()
    if "--ray" in arguments:  # Ray has tests of its own.
        assert parse(arguments).ray
        arguments = arguments[: arguments.index("--ray")]
    assert main([*arguments, "--traceback"]) == 0, line


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED, "No image qualifies", FIRST_SEEN)
@may_warn("You are using the legacy TorchScript", "The feature will be removed")
@pytest.mark.parametrize("page", PAGES_WITH_CODE)
def test_every_block_of_code_runs(page, surroundings):
    for language, code in BLOCK.findall(PAGES[page]):
        assert language in ("python", "sh"), code
        if language == "python":
            exec(compile(code, page, "exec"), surroundings)
        else:
            for line in code.replace("\\\n", "").splitlines():
                run_command(line)


def test_only_the_file_formats_name_a_release():
    release = re.compile(r"release \d|\b0\.\d\.0\b|earlier release", re.IGNORECASE)
    assert [name for name, text in PAGES.items() if release.search(text)] == ["file-formats.md"]


def test_every_benchmark_is_in_the_manual_and_every_one_there_exists(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    named = set(re.findall(r"python -m benchmarks\.(\w+)", "".join(PAGES.values())))
    modules = {
        p.stem: importlib.import_module(f"benchmarks.{p.stem}")
        for p in ROOT.glob("benchmarks/[a-z]*.py")
    }
    assert named == {name for name, module in modules.items() if hasattr(module, "main")}


def test_the_manual_lists_every_method():
    assert [name for name in METHODS if f"`{name}`" not in PAGES["baselines.md"]] == []
