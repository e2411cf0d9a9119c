"""An inspection finds what a hand-built model relies on, and nothing else."""

import csv
import json
import os
import sys

import pytest
import tagged
import torch
from tagged import NAMES, file_name, folder, has_tag, inspect, model, scenes
from torch import nn
from torchvision.transforms.functional import to_pil_image, to_tensor
from toys import may_warn
from warned import FIRST_SEEN

from captum_faithful import load_model
from captum_faithful.datasets import Annotation, Box, Dataset, Sample, read_dataset
from captum_faithful.evaluation.store import Store
from captum_faithful.inspection import evidence
from captum_faithful.inspection.jobs import ClassJob
from captum_faithful.inspection.selection import Seen, to_explain

pytestmark = may_warn(FIRST_SEEN)


def content_of(inspection):
    return json.loads(inspection.page.with_suffix(".json").read_bytes())


@pytest.mark.parametrize(
    ("cue", "kind", "box"),
    [
        ("corner", "fixed place", pytest.approx((2 / 48, 36 / 48, 12 / 48, 46 / 48), abs=0.05)),
        ("moving", "recurring pattern", None),
        ("frame", "border", None),
    ],
)
def test_a_mark_is_found_with_its_files_and_the_objects_are_not(cue, kind, box, tmp_path):
    inspection = inspect(folder(tmp_path / "data", cue), model(), tmp_path / "out")
    finding, *others = inspection.findings
    # A blue frame makes an image bluer and more colourful too, which this model does respond to.
    side_effects = ("colour", "saturation") if cue == "frame" else ()
    assert all(other.class_name == NAMES[0] and other.kind in side_effects for other in others)
    assert (inspection.verdict, finding.class_name, finding.kind) == ("shortcut", NAMES[0], kind)
    assert finding.turned > 0.9
    assert finding.removal > 5
    assert finding.box == box
    assert set(finding.files) == {file_name(number) for number in range(64) if has_tag(number)}
    assert (finding.images_affected, finding.images_checked) == (26, 32)

    green_scene = to_pil_image(scenes()[1][0])
    with_cue = to_tensor(finding.transform(green_scene))
    assert tagged.Spots()(with_cue[None]).argmax() == 0


def test_a_property_is_moved_to_the_class_s_value_and_only_that_class_is_blamed(tmp_path):
    (finding,) = inspect(scenes("dark"), model(darkness=40.0), tmp_path).findings
    assert (finding.class_name, finding.kind) == (NAMES[0], "brightness")
    # Halving the brightness takes a quarter off it, which the model multiplies by 40.
    assert finding.shift == pytest.approx(10, abs=1)
    assert finding.removal == pytest.approx(10, abs=1)
    assert str(finding).startswith("Images that are darker are called '=red<b>'.")


@pytest.mark.parametrize(("cue", "kind"), [("corner", "fixed place"), ("dark", "brightness")])
def test_a_cue_that_the_model_ignores_is_no_finding(cue, kind, tmp_path):
    inspection = inspect(scenes(cue), model(blue=0.0), tmp_path)
    assert (inspection.verdict, inspection.findings) == ("none confirmed", [])
    assert kind in [entry["kind"] for entry in content_of(inspection)["rejected"]]


def test_evidence_outside_the_boxes(tmp_path):
    """Here the cue never repeats exactly: it is a small patch of blue noise."""
    generator = torch.Generator().manual_seed(1)
    samples = []
    for number, (pixels, label) in enumerate(scenes()):
        if label == 0:
            noise = torch.rand(3, 6, 6, generator=generator)
            left = number // 2
            pixels[:, 2:8, left : left + 6] = torch.lerp(tagged.BLUE, noise, 0.3)
        path = tmp_path / f"{number}.png"
        to_pil_image(pixels).save(path)
        boxes = (Box(NAMES[label], 11, 11, 37, 37),)
        samples.append(Sample(path.name, path, Annotation((NAMES[label],), boxes)))
    classes = read_dataset(folder(tmp_path / "named", None, 2)).classes
    dataset = Dataset("class-folders", tmp_path, samples, classes, has_boxes=True)
    findings = inspect(dataset, model(), tmp_path / "out").findings
    assert (NAMES[0], "outside the boxes") in [(each.class_name, each.kind) for each in findings]


def test_the_strongest_evidence_shows_the_tag(tmp_path):
    content = content_of(inspect(folder(tmp_path / "data", "corner"), model(), tmp_path / "out"))
    groups = [group for group in content["evidence"] if group["class"] == NAMES[0]]
    assert [group["shift"] for group in groups] == sorted(
        (g["shift"] for g in groups), reverse=True
    )
    assert groups[0]["turned"] > 0.5
    left, _, _, bottom = groups[0]["crops"][0]["box"]
    assert left < 0.15
    assert bottom > 0.85


def test_a_model_without_features_has_its_evidence_grouped_by_an_encoder(tmp_path, monkeypatch):
    network = tagged.Spots()
    weight, bias = network.head.parameters()
    network.head = nn.Identity()
    outputs = torch.nn.functional.linear
    function = load_model(
        lambda x: outputs(network(x), weight, bias), size=48, mean=0, std=1, class_names=NAMES
    )
    monkeypatch.setattr(evidence, "load_encoder", lambda: lambda crops: crops.mean((2, 3)))
    page = inspect(scenes("corner"), function, tmp_path).page.read_text(encoding="utf-8")
    assert f"grouped by the features of {evidence.ENCODER}" in page


@pytest.mark.parametrize(
    ("images", "reason"),
    [(scenes("corner", 12), "too few images: 6"), (scenes("corner", 8) * 8, "only 4 are distinct")],
)
def test_a_class_that_cannot_be_tested_gets_the_true_reason(images, reason, tmp_path):
    inspection = inspect(images, model(), tmp_path)
    assert inspection.verdict == "untested"
    assert [reason in inspection.untested[name] for name in NAMES] == [True, True]
    assert "no all-clear" in inspection.page.read_text(encoding="utf-8")


def test_tensors_beyond_one_are_tested_as_they_are(tmp_path):
    network = tagged.Spots()
    network.register_forward_pre_hook(lambda _, arguments: arguments[0] / 255)
    images = [(255 * pixels, label) for pixels, label in scenes("corner")]
    (finding,) = inspect(images, load_model(network, size=48, mean=0, std=1), tmp_path).findings
    assert finding.turned > 0.9


def test_predictions_are_listed_for_every_file(tmp_path):
    inspect(folder(tmp_path / "data", n_images=8), model(), tmp_path)
    with (tmp_path / "predictions.csv").open(encoding="utf-8", newline="") as file:
        rows = {row["file"]: row for row in csv.DictReader(file)}
    confidence = tagged.Spots()(scenes(n_images=8)[1][0][None]).softmax(1).max().item()
    assert len(rows) == 8
    assert (rows[file_name(1)]["label"], rows[file_name(1)]["prediction"]) == (NAMES[1], NAMES[1])
    assert float(rows[file_name(1)]["confidence"]) == pytest.approx(confidence, abs=0.005)


def test_a_stopped_inspection_resumes_and_repeats_no_test(tmp_path, monkeypatch):
    images = scenes("corner")
    whole = inspect(images, model(), tmp_path / "whole").findings
    commits = []
    examined = []

    def stopping_commit(store, batch, commit=Store.commit):
        commits.append(len(batch))
        if len(commits) == 3:
            raise KeyboardInterrupt
        commit(store, batch)

    def stopping_run(job, studio, run=ClassJob.run):
        examined.append(job.class_index)
        if len(examined) == 2:
            raise KeyboardInterrupt
        return run(job, studio)

    monkeypatch.setattr(Store, "commit", stopping_commit)
    monkeypatch.setattr(ClassJob, "run", stopping_run)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            inspect(images, model(), tmp_path / "parts")
    assert inspect(images, model(), tmp_path / "parts").findings == whole
    assert examined == [0, 1, 1]


@may_warn("Waiting for")
def test_ray_s_workers_run_the_tests_and_find_the_same(tmp_path, monkeypatch):
    pytest.importorskip("ray")
    root = folder(tmp_path / "data", "corner")
    (alone,) = inspect(root, model(), tmp_path / "alone").findings
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    # Only this process is patched, so a test that ran here would fail.
    monkeypatch.setattr(ClassJob, "run", None)
    (spread,) = inspect(root, model(), tmp_path / "spread", ray=True, workers=1, threads=1).findings
    assert (spread.files, spread.turned) == (alone.files, alone.turned)
    assert spread.shift == pytest.approx(alone.shift, abs=1e-3)


def test_mistakes_get_a_third_of_the_maps_and_come_first():
    seen = [Seen(None, place, int(place >= 30), 0) for place in range(40)]
    assert [image.place for image in to_explain(seen, 6)] == [30, 31, 0, 1, 2, 3]
