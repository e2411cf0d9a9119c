"""A hand-built model that knows two objects, and one mark that is none."""

import csv
import re
from html import escape

import pytest
import torch
from layouts import write
from torch import nn
from torch.nn.functional import avg_pool2d
from torchvision.transforms.functional import to_pil_image
from toys import may_warn
from warned import FIRST_SEEN, prints

from captum_faithful import inspect_model, load_model
from captum_faithful.cli import main
from captum_faithful.datasets import Annotation, Box, Dataset, Sample, read_dataset
from captum_faithful.evaluation.store import Store
from captum_faithful.inspection.material import Seen, halves, to_explain

NAMES = ["=red<b>", "green"]
QUICK = {"method": "mhe-e:n_samples=128,grid_size=6", "per_class": 6, "show_progress": False}
pytestmark = may_warn(FIRST_SEEN)


class Patches(nn.Module):
    """Class 0 is a red square, and class 1 a green one. Blue, anywhere, also speaks for class 0."""

    class_names = NAMES

    def __init__(self, blue=3.0):
        super().__init__()
        self.blue = blue
        self.eval()

    def forward(self, x):
        pure = avg_pool2d(x - (x.sum(1, keepdim=True) - x) / 2, 5, stride=1)
        red, green, blue = (pure - 0.3).relu().amax((2, 3)).T
        return 8 * torch.stack([red + self.blue * blue, green + 0.05], 1) - 3


def scenes(where, n=64):
    """With each object's box."""
    generator = torch.Generator().manual_seed(0)
    for number in range(n):
        label, x = number % 2, 0.3 + 0.3 * torch.rand(3, 32, 32, generator=generator)
        top, left, y, z = torch.randint(9, 17, (4,), generator=generator).tolist()
        x[:, top : top + 7, left : left + 7] = torch.eye(3)[label, :, None, None]
        if label == 0 and where and (number % 10 < 6 or where == "always"):
            y, z = (25 * (y % 2), 3 * (z - 9)) if where == "moving" else (25, 1)
            x[:, y : y + 6, z : z + 6] = torch.eye(3)[2, :, None, None]
        yield x, label, (left, top, left + 7, top + 7)


def model(**options):
    return load_model(Patches(**options), size=32, mean=0, std=1, device="cpu")


def folder(root, where, n=64):
    for number, (x, label, _) in enumerate(scenes(where, n)):
        (root / NAMES[label]).mkdir(parents=True, exist_ok=True)
        to_pil_image(x).save(root / NAMES[label] / f"<img src=x>{number}.png")
    return root


@pytest.mark.parametrize(
    ("where", "kind"),
    [("corner", "fixed place"), ("always", "fixed place"), ("moving", "recurring pattern")],
)
def test_the_mark_is_found_and_the_objects_are_not(where, kind, tmp_path):
    (found,) = inspect_model([*scenes(where)], model(), out=tmp_path, **QUICK).findings
    assert (found.class_name, found.kind) == (NAMES[0], kind)
    assert found.pasting > 0.8
    assert found.images_affected == (32 if where == "always" else 20)
    expected = None if where == "moving" else pytest.approx((0.03, 0.78, 0.22, 0.97), abs=0.05)
    assert found.box == expected


@pytest.mark.parametrize(("where", "blue"), [(None, 3.0), ("corner", 0.0)])
def test_nothing_is_found_unless_the_model_uses_a_mark(where, blue, tmp_path):
    done = inspect_model([*scenes(where)], model(blue=blue), out=tmp_path, **QUICK)
    assert not done.findings
    assert "2 of the 2 classes had" in done.page.read_text(encoding="utf-8")


def test_evidence_outside_the_boxes(tmp_path):
    """The mark is too unlike itself to be a look: a blue field of any size and shade."""
    samples, generator = [], torch.Generator().manual_seed(1)
    for number, (x, label, corners) in enumerate(scenes(None)):
        if label == 0:
            x[:, :8] = torch.rand(3, 8, 32, generator=generator) ** torch.tensor([6, 6, 0.2]).view(
                3, 1, 1
            )
        to_pil_image(x).save(path := tmp_path / f"{number}.png")
        boxes = (Box(NAMES[label], *corners),)
        samples.append(Sample(path.name, path, Annotation((NAMES[label],), boxes)))
    classes = read_dataset(folder(tmp_path / "named", None, 2)).classes
    dataset = Dataset("class-folders", tmp_path, samples, classes, has_boxes=True)
    findings = inspect_model(dataset, model(), out=tmp_path, **QUICK).findings
    assert (NAMES[0], "outside the boxes") in [(one.class_name, one.kind) for one in findings]


def test_too_few_images_are_said_to_be(tmp_path):
    page = inspect_model([*scenes("corner", 12)], model(), out=tmp_path, **QUICK).page
    assert "Nothing could be tested" in page.read_text(encoding="utf-8")


def test_a_stopped_inspection_resumes_to_the_same_findings(tmp_path, monkeypatch):
    images, commits = [*scenes("corner")], []

    def stopping(store, batch, commit=Store.commit):
        commits.append(len(batch))
        if len(commits) in (3, 11):
            raise KeyboardInterrupt
        commit(store, batch)

    whole = inspect_model(images, model(), out=tmp_path / "whole", **QUICK).findings
    monkeypatch.setattr(Store, "commit", stopping)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            inspect_model(images, model(), out=tmp_path, **QUICK)
    assert inspect_model(images, model(), out=tmp_path, **QUICK).findings == whole
    assert len(commits) == 8 + 2 + 2  # the predictions, the maps, and the two that were lost


@prints(FIRST_SEEN)
def test_the_command_shows_confusions_and_keeps_text_as_text(tmp_path, capsys):
    root = folder(tmp_path / "data", "corner")
    for number in (0, 2):  # two with the mark, among the other class
        write(
            root / NAMES[1] / f"odd{number}.png",
            (root / NAMES[0] / f"<img src=x>{number}.png").read_bytes(),
        )
    words = ["--model", "python:test_inspection:Patches", "--size", 32, "--mean", 0, "--std", 1]
    assert main([*map(str, ["inspect", root, "--out", tmp_path, "--per-class", 6, *words])]) == 0
    said = capsys.readouterr()
    assert "takes about" in said.err
    assert re.search(r"turns \d+% of the other images into '=red<b>'", said.out)
    page = (tmp_path / "inspection.html").read_text(encoding="utf-8")
    assert f"green taken for {escape(NAMES[0])} <small>(2" in page
    assert ("red<b>" in page, "<img src=x>" in page) == (False, False)
    with (tmp_path / "findings.csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["class"], float(row["y1"]) > 0.9) == ("'=red<b>", True)


def test_mistakes_come_first_and_no_image_that_was_explained_tests():
    seen = [Seen(None, place, int(place >= 30), 0) for place in range(40)]
    chosen = to_explain(seen, 6)
    assert [image.place for image in chosen] == [30, 31, 0, 1, 2, 3]
    raising, testing = halves(seen, {image.place for image in chosen})
    assert (len(raising), len(testing)) == (20, 20)
    assert set(chosen) <= set(raising)
    assert not set(raising) & set(testing)
