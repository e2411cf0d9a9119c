"""No command loses a file, and one bad file stops no other."""

import csv
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from evaluated import TOY, with_classes
from layouts import funnybirds, photo, photos
from PIL import Image
from toys import TinyViT
from warned import ORDER_IGNORED, WEAK_EVIDENCE, prints

from captum_faithful.cli import main
from captum_faithful.funnybirds import run as birds

pytestmark = prints(ORDER_IGNORED, *WEAK_EVIDENCE, "No image qualifies")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def explain(*words, method="saliency"):
    return main(["explain", *map(str, words), *TOY, "--method", method])


def maps():
    return {path.name: np.load(path).tolist() for path in Path("explanations").glob("*.npy")}


def test_images_of_one_name_keep_their_own_files_from_command_to_command():
    monday, tuesday = photo(Path("monday/=img.png"), 1), photo(Path("tuesday/=img.png"), 2)
    explain(monday), explain(tuesday)
    before = maps()
    explain(tuesday, monday)
    assert (len(before), maps()) == (2, before)
    with open("explanations/index.csv", newline="") as file:
        owners = {row["files"]: Path(row["image"]).parent.name for row in csv.DictReader(file)}
    assert owners == {"./=img.*": "monday", "./=img-2.*": "tuesday"}


def test_long_targets_that_begin_alike_get_two_files():
    names = [f"{'a very long name ' * 9}{number}" for number in range(4)]
    Path("names.txt").write_text("\n".join(names))
    for name in names[:2]:
        assert explain(photo(Path("a.png")), "--class-names", "names.txt", "--target", name) == 0
    one, other = maps().values()
    assert one != other


def test_calibrate_replaces_only_statistics(capsys):
    command = ["calibrate", str(photos(Path("photos"), 2)), *TOY, "--out"]
    assert [main([*command, "own.safetensors"]) for _ in range(2)] == [0, 0]
    safetensors.torch.save_file(TinyViT().state_dict(), best := Path("best.safetensors"))
    before = best.read_bytes()
    assert main([*command, str(best)]) == 2
    assert "another kind" in capsys.readouterr().err
    assert best.read_bytes() == before


def test_a_mistyped_exif_field_spares_the_other_photos():
    folder = photos(Path("photos"), 2)
    # Turned, and with text where the resolution's fraction should be.
    fields = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + fields + bytes(4)
    Image.new("RGB", (20, 20)).save(folder / "0-odd.jpg", exif=exif)
    assert explain(folder) in (0, 1)
    assert {"0.saliency.npy", "1.saliency.npy"} <= maps().keys()


def test_a_signed_map_is_drawn_signed():
    def panel(method):
        explain(photo(Path("a.png")), method=method)
        (path,) = Path("explanations").glob("*.png")
        pixels = np.array(Image.open(path).convert("RGB"))[90:280, 320:540]
        path.unlink()
        return pixels

    assert (panel("mhe:signed=true") != panel("mhe")).mean() > 0.5


def test_an_interrupted_funnybirds_keeps_the_methods_that_have_finished(monkeypatch, capsys):
    funnybirds(Path("birds"))
    model = [
        "--model",
        "python:test_outputs:three_classes",
        "--size",
        "16",
        "--transform",
        "imagenet",
    ]
    command, seen = ["funnybirds", "birds", *model, "--method", "saliency", "random", "--out"], []

    def interrupted(measured, score=birds.score_image):
        seen.append(measured)
        if len(seen) == 2:
            raise KeyboardInterrupt
        return score(measured)

    monkeypatch.setattr(birds, "score_image", interrupted)
    assert main([*command, "stopped.csv"]) == 130
    assert "interrupted\n" in capsys.readouterr().err  # with no promise to resume
    assert main([*command, "whole.csv"]) == 0
    header, first_method, _ = Path("whole.csv").read_text().splitlines()
    assert Path("stopped.csv").read_text().splitlines() == [header, first_method]


def three_classes():
    return with_classes(3)
