"""The user's own suspects, the retest of an earlier inspection, and the gate."""

import csv
import json
import re
from pathlib import Path

import pytest
import tagged
from PIL import Image
from tagged import NAMES, add_tag, file_name, folder, has_tag, inspect, model, scenes
from torchvision.transforms.functional import to_pil_image
from toys import may_warn
from warned import FIRST_SEEN, prints

from captum_faithful.cli import main

FIXTURE = Path(__file__).parents[2] / "fixtures" / "inspection-v1.json"
pytestmark = may_warn(FIRST_SEEN)


def mended():
    return tagged.Spots(blue=0.0)


def run_command(root, out, *words, network="tagged:Spots"):
    preprocessing = ["--size", tagged.SIZE, "--mean", 0, "--std", 1]
    quick = ["--method", "saliency", "--per-class", 4]
    command = ["inspect", root, "--out", out, "--model", f"python:{network}", *words]
    return main([*map(str, command + preprocessing + quick)])


@pytest.mark.parametrize("suspect", [to_pil_image(tagged.tag()), add_tag, "python:tagged:add_tag"])
def test_a_suspect_that_no_image_holds_is_confirmed_only_if_the_model_reads_it(suspect, tmp_path):
    images = scenes(n_images=24)
    (finding,) = inspect(images, model(), tmp_path / "old", suspects=suspect).findings
    assert (finding.class_name, finding.kind, finding.turned) == (NAMES[0], "suspect", 1)
    assert finding.files == ()

    inspection = inspect(images, model(blue=0.0), tmp_path / "new", suspects=[suspect])
    assert inspection.findings == []
    assert len(inspection.suspects) == 1


def test_a_picture_lists_the_files_that_hold_it(tmp_path):
    picture = tmp_path / "tag.png"
    to_pil_image(tagged.tag()).save(picture)
    root = folder(tmp_path / "data", "moving", 24)
    (suspect,) = inspect(root, model(), tmp_path / "out", suspects=picture).suspects
    assert set(suspect.files) == {file_name(number) for number in range(24) if has_tag(number)}


@prints(FIRST_SEEN)
def test_the_gate_fails_the_old_model_and_passes_the_mended_one(tmp_path, capsys):
    root = folder(tmp_path / "data", "corner")
    assert run_command(root, tmp_path / "v1", "--fail-above", 0.05) == 3
    printed = capsys.readouterr()
    assert "takes about" in printed.err
    assert "turns 100% of the other images into '=red<b>'" in printed.out
    with (tmp_path / "v1" / "findings.csv").open(encoding="utf-8", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["class"], row["kind"]) == ("'=red<b>", "fixed place")
    assert float(row["y1"]) > 0.9

    gate = ["--retest", tmp_path / "v1", "--fail-above", 0.05]
    assert run_command(root, tmp_path / "v2", *gate, network="test_suspects:mended") == 0
    assert re.search(r"turns 0% .* It turned 100% in the earlier", capsys.readouterr().out)
    # These images hold no tag, so only the retest can fail the old model on them.
    assert run_command(folder(tmp_path / "clean"), tmp_path / "v3", *gate) == 3


@prints(FIRST_SEEN)
def test_the_gate_does_not_pass_a_model_of_which_nothing_was_tested(tmp_path, capsys):
    root = folder(tmp_path / "data", "corner", 8)
    assert run_command(root, tmp_path / "out", "--fail-above", 0.05) == 1
    assert "no all-clear" in capsys.readouterr().out


def test_every_kind_of_cue_in_a_file_of_format_1_is_retested(tmp_path):
    earlier = json.loads(FIXTURE.read_bytes())
    assert earlier["version"] == 1
    retests = inspect(scenes(n_images=24), model(darkness=40.0), tmp_path, retest=FIXTURE).retests
    kinds = ["fixed place", "recurring pattern", "brightness", "suspect", "suspect"]
    assert sorted(retest.kind for retest in retests) == sorted(kinds)
    assert min(retest.turned for retest in retests) > 0.8
    assert min(retest.earlier_turned for retest in retests) > 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fail_above": 5}, "such as 0.05 for 5%"),
        ({"retest": "nowhere"}, "There is no inspection.json in nowhere"),
        ({"retest": __file__}, "cannot be read as an inspection"),
        ({"suspects": Image.new("RGBA", (4, 4))}, "wholly transparent"),
        ({"suspects": Image.new("RGB", (96, 96))}, "would hide 100% of an image"),
        ({"suspects": "mine.py:stamp"}, "write python:MODULE:FUNCTION"),
        ({"suspects": lambda image: None}, "must return a PIL image, not NoneType"),
        ({"suspects": 3}, "function from a PIL image to one, not int"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(options, message, tmp_path):
    with pytest.raises((OSError, TypeError, ValueError), match=message):
        inspect(scenes(n_images=8), model(), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
