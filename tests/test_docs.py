"""The code in the README and the manual runs as printed, with toys for its models and folders."""

import importlib
import re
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
from texts import Associations, Sentiment, Words, reference, sentence
from torchvision.transforms.functional import to_pil_image
from toys import images, may_warn
from warned import FIRST_SEEN, ORDER_IGNORED, WEAK_EVIDENCE

from captum_faithful import sample_photo
from captum_faithful.cli import main
from captum_faithful.cli.parser import parse
from captum_faithful.datasets.imagenet import imagenet_classes
from captum_faithful.evaluation.metric_table import METRICS
from captum_faithful.methods.table import METHODS
from captum_faithful.models import from_timm
from captum_faithful.models.loaded import ModelParts
from captum_faithful.models.preprocessing import plain

ROOT = Path(__file__).parents[1]
PAGES = {
    p.name: p.read_text(encoding="utf-8") for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture
def surroundings(tmp_path, monkeypatch):
    """The files and names that the pages take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(METHODS, "input-x-gradient", None)  # so that it is gone after the test
    monkeypatch.setitem(METRICS, "kept", None)
    names = [entry.name for entry in imagenet_classes().values()]
    preprocessing = plain((16, 16), 16)
    monkeypatch.setattr(
        from_timm, "from_timm", lambda _: ModelParts(with_classes(1000), preprocessing, names)
    )
    monkeypatch.setitem(
        sys.modules, "birds", SimpleNamespace(model=lambda: with_classes(3, patch=32))
    )
    shutil.copytree(sample_photo().parent, "photos")
    for name in ("dog.jpg", "photo.jpg"):
        shutil.copy(sample_photo(), name)
    shutil.copy(ROOT / "docs/images/watermark.png", ".")
    Path("val").mkdir()
    for number, pixels in enumerate(images(6)):
        to_pil_image(pixels.sigmoid()).save(f"val/{number}.png")
    kaggle(tmp_path / "imagenet")
    funnybirds(tmp_path / "FunnyBirds")
    yield {
        "model": with_classes(1000),
        "network": with_classes(4),
        "bird_model": with_classes(3),
        "clip": tiny_clip((16, 16)),
        "images": images(),
        "photos": images(4, seed=1),
        "labels": torch.tensor([281, 207]),
        "attributions": images(seed=2),
        "boxes": [torch.tensor([[0, 0, 8, 8]])] * 2,
        "image": scenes.scene(),
        "detector": scenes.Detector(),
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
        "classifier": Sentiment(),
        "ids": sentence(8),
        "reference_ids": reference(sentence(8)),
        "tokens": list("abcdefgh"),
        "vqa": lambda image, ids: 3 * image[:, :2, 0, 0] + Sentiment()(ids),
        "llm": Associations(),
        "llm_tokenizer": Words(),
    }
    pyplot.close("all")


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED, "No image qualifies", FIRST_SEEN)
@pytest.mark.parametrize("page", sorted(name for name, text in PAGES.items() if BLOCK.search(text)))
def test_the_page_runs(page, surroundings):
    for language, code in BLOCK.findall(PAGES[page]):
        if language == "python":
            exec(compile(code, page, "exec"), surroundings)
        for line in re.findall("^captum-faithful (.*)", code, re.MULTILINE):
            words = shlex.split(line, comments=True)
            if "--ray" in words:  # Ray has a test of its own
                assert parse(words).ray
                words = words[: words.index("--ray")]
            assert main([*words, "--traceback"]) == 0, line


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
