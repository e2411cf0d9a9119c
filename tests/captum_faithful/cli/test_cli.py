"""The command line, on a toy model."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from evaluated import TOY
from PIL import Image
from toys import may_warn
from warned import COLLAPSED, ORDER_IGNORED, WEAK_EVIDENCE, prints

from captum_coiba import CoIBA
from captum_faithful import load_model, read_image, sample_photo
from captum_faithful.cli import main
from captum_faithful.methods.table import METHODS
from captum_mhe import MHE

QUICK = ["--method", "mhe:n_samples=64"]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(*words):
        try:
            code = main([str(word) for word in words])
        except SystemExit as exit:
            code = exit.code
        out, err = capsys.readouterr()
        return (
            code,
            out,
            [line.rpartition("\r")[2] for line in err.split("\n") if "captum-" in line],
        )

    return run


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("cat", "coffee"):
        shutil.copy(sample_photo(name), tmp_path / "photos")
    return tmp_path / "photos"


def toy_and_cat():
    model = load_model(TOY[1], size=16, transform="imagenet", device="cpu")
    return model.module, model.preprocess(read_image(sample_photo()))


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_the_saved_maps_are_those_of_the_library(run, tmp_path):
    code, out, _ = run("explain", *TOY, "--method", "mhe", "coiba", "--target", "2", "--seed", "4")
    module, x = toy_and_cat()
    mhe = MHE(module).explain(x, target=2, seed=4)
    coiba = CoIBA(module).attribute(x, target=2, seed=4)
    assert code == 0
    assert f"{float(mhe.confidence):.3f}       {float(mhe.explained_confidence):.3f}" in out
    assert np.array_equal(np.load("explanations/cat.2.mhe.npy"), mhe.attribution[0, 0])
    assert np.allclose(np.load("explanations/cat.2.coiba.npy"), coiba[0].sum(0))
    assert np.array(Image.open("explanations/cat.2.mhe+coiba.figure.png")).std() > 20


@prints(ORDER_IGNORED, COLLAPSED, *WEAK_EVIDENCE)
def test_every_method_side_by_side(run, tmp_path):
    code, out, _ = run("explain", *TOY, "--method", *METHODS, "--out", "out")
    assert code == 0
    for name in METHODS:
        assert f" {name} " in out
        assert np.load(f"out/cat.{name}.npy").std() > 0


@prints(*WEAK_EVIDENCE)
def test_stems_collide_and_bad_files_are_skipped(run, photos):
    shutil.copy(photos / "coffee.jpg", photos / "CAT.PNG")
    shutil.copy(photos / "cat.jpg", photos / "猫 $x$.Jpeg")
    (photos / "broken.jpg").write_text("not a photo")
    for _ in range(2):  # the second time, the folder also holds the first one's figures
        code, out, errors = run("explain", *TOY, *QUICK, photos, "missing.png", "--out", photos)
        skipped = [line for line in errors if "skipped" in line]
        assert code == 1, errors
        assert len(skipped) == 2
        assert "broken.jpg" in skipped[0]
        assert "missing.png" in skipped[1]
        maps = {path.name.split(".")[0]: np.load(path) for path in photos.glob("*.npy")}
        assert maps.keys() == {"CAT", "cat-2", "coffee", "猫 $x$"}
    assert np.array_equal(maps["CAT"], maps["coffee"])
    assert np.array_equal(maps["cat-2"], maps["猫 $x$"])
    assert "猫 $x$.Jpeg" in out


@prints(*WEAK_EVIDENCE)
def test_class_names_stay_text(run, tmp_path):
    (tmp_path / "names.txt").write_text("$\\bad{$\x1b[2J\nb\nc\nd")
    code, out, _ = run("explain", *TOY, *QUICK, "--class-names", "names.txt", "--target", "0")
    assert code == 0
    assert "$\\bad{$\\x1b[2J" in out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "required"),
        (["explain", "--method", "nope"], "no method 'nope'"),
        (["explain", "--bogus"], "--bogus"),
        (["explain", "--model", "nope"], "timm has no model"),
        (["explain", "--model", "python:nope:f"], "No module named"),
        (["explain", "--checkpoint", "x.pt"], "need --model"),
        (["explain", *TOY, "--prompt", "a"], "go together"),
        (["explain", *TOY, "--target", "9"], "0 to 3"),
        (["explain", *TOY, "--device", "abacus"], "not available"),
        (["explain", *TOY, "--method", "mhe:n_sample=9"], "n_sample"),
        (["explain", *TOY, "--method", "coiba", "--statistics", sample_photo()], "damaged"),
        (["explain", *TOY, "--statistics", "x"], "is for --method coiba"),
        (["explain", *TOY, "--out", sample_photo()], "is a file"),
        (["explain", *TOY, "."], "no images"),
        (["calibrate", ".", *TOY, "--out", "x"], "two images"),
    ],
)
def test_usage_errors_are_one_line(run, words, cause):
    code, _, errors = run(*words)
    assert code == 2
    assert len(errors) == 1
    assert cause in errors[0]


def test_help_imports_no_torch():
    program = (
        "import sys; sys.modules['torch'] = None; from captum_faithful.cli import main; main()"
    )
    done = subprocess.run([sys.executable, "-c", program, "explain", "--help"], capture_output=True)
    assert done.returncode == 0
    assert b"120 megapixels" in b" ".join(done.stdout.split())


def test_calibrate_and_use_the_statistics(run, photos):
    assert run("calibrate", photos, *TOY, "--out", "toy.safetensors")[0] == 0
    code, _, _ = run("explain", *TOY, "--method", "coiba", "--statistics", "toy.safetensors")
    model = load_model(TOY[1], size=16, transform="imagenet", device="cpu")
    both = model.preprocess(*map(read_image, sorted(photos.iterdir())))
    expected = CoIBA(model.module).calibrate(both).attribute(both[:1], seed=0)
    assert code == 0
    assert np.allclose(np.load("explanations/cat.coiba.npy"), expected[0].sum(0), rtol=0.02)
