"""Nothing stale is used, and what stops or holds up a run is named."""

import sqlite3
import threading
import warnings

import numpy as np
import pytest
import torch
from captum.attr import InputXGradient, Saliency
from evaluated import table, toy, wide
from layouts import kaggle, photo, photos, write
from PIL import Image
from toys import TinyViT, Wrapped, caught, count, images, may_warn
from warned import FIRST_SEEN, NO_CLASS_NAMES, ORDER_IGNORED

from captum_coiba import CoIBA
from captum_faithful import evaluate, load_model, read_results, write_report
from captum_faithful.cli import main

pytestmark = may_warn(FIRST_SEEN, ORDER_IGNORED, NO_CLASS_NAMES, "The data set's classes are not")


@pytest.fixture
def run(tmp_path):
    photos(tmp_path / "photos", 4)

    def run(methods="saliency", metrics="dis", data="photos", out="out", model=None, **options):
        model = model or toy()
        return evaluate(tmp_path / data, model, methods, metrics, out=tmp_path / out, **options)

    return run


def test_a_replaced_image_is_done_again(run, tmp_path):
    before = table(run())
    photo(tmp_path / "photos/3.png", seed=99)
    with pytest.warns(UserWarning, match=r"1 images, 3.png \(its file\)"):
        after = table(run())
    assert (after != before).sum() == 1
    np.testing.assert_allclose(after, table(run(out="fresh")), atol=1e-6)


@pytest.mark.parametrize(("what", "old", "new"), [("boxes", "4 2 19", "9 2 19"), ("label", "", "")])
def test_changed_annotations_are_done_again(what, old, new, run, tmp_path):
    listed = kaggle(tmp_path / "in") / "LOC_val_solution.csv"
    options = {"metrics": "ehr", "data": "in", "model": wide(1000), "target": "true"}
    run(**options)
    text = listed.read_text()
    if what == "label":
        old, new = text.splitlines()[1].split(",")[1][:9], "n01514668"
    write(listed, text.replace(old, new))
    with pytest.warns(UserWarning, match=f"its {what}"):
        after = run(**options)
    fresh = run(**options, out="fresh")
    assert np.array_equal(after.targets, fresh.targets)
    np.testing.assert_allclose(table(after), table(fresh), atol=1e-6)


def test_a_users_calibration_is_never_replaced_by_the_cache(run):
    def calibrated(seed):
        return lambda model: CoIBA(model).calibrate(seed * images(4, seed=seed))

    methods = {"one": calibrated(1), "other": calibrated(5)}
    run(methods, limit=2)
    resumed, whole = run(methods), run({"other": calibrated(5)}, out="whole")
    np.testing.assert_allclose(
        resumed.scores("other", "dis"), whole.scores("other", "dis"), atol=1e-5
    )
    assert not np.allclose(resumed.scores("one", "dis"), whole.scores("other", "dis"), atol=1e-5)


def test_a_users_method_runs_under_any_name_and_is_never_exchanged(run):
    mine = run({"saliency": InputXGradient}, limit=2)
    expected = run("python:captum.attr:InputXGradient", limit=2, out="other")
    assert np.array_equal(table(mine), table(expected))
    for other in ("saliency", {"saliency": Saliency}):
        with pytest.raises(ValueError, match="its code has changed"):
            run(other)


def test_a_bfloat16_model(run):
    model = load_model(TinyViT().bfloat16(), size=16, transform="imagenet")
    methods = ["saliency", "integrated-gradients", "occlusion", "gradcam:signed=true", "coiba"]
    assert np.isfinite(table(run(methods, "deletion:steps=4", model=model))).all()


def test_each_kind_of_warning_is_told_once(run):
    class Doubtful(Saliency):
        def attribute(self, inputs, target):
            maps = super().attribute(inputs, target)
            warnings.warn(f"The sum is {inputs.sum():.3f}.", stacklevel=1)
            return maps

    with caught() as texts:
        run({"doubtful": Doubtful})
    assert count(texts, "The sum is") == 1


def test_a_score_is_undefined_if_one_of_its_levels_is(run):
    class Tolerant(Wrapped):
        def forward(self, x):
            missing = (x == 0).flatten(1).float().mean(1, keepdim=True)
            return torch.where(missing > 0.5, self.model(x), torch.tensor([3.0, 0, 0, -1]))

    class Photo(Saliency):
        def attribute(self, inputs, target):
            return inputs

    model = load_model(Tolerant(TinyViT()), size=16, transform="imagenet")
    metric = "sensitivity_n:levels=(1,200),n_sets=4"
    results = run({"photo": Photo}, metric, model=model)
    assert np.isnan(results.scores("photo", metric)).all()
    assert np.isfinite(results.parts("photo", metric)[1]).tolist() == [[False, True]] * 4


def test_boxes_on_a_photo_with_an_exif_rotation(run, tmp_path):
    path = next(kaggle(tmp_path / "in").rglob("val/*.JPEG"))
    (exif := Image.Exif())[0x0112] = 3
    Image.open(path).copy().save(path, "JPEG", exif=exif)
    with pytest.warns(UserWarning, match="EXIF rotation"):
        results = run(metrics=["ehr", "dis"], data="in")
    assert [(one.image, one.metric) for one in results.failures] == [(path.name, "ehr")]


def test_a_lost_gpu_stops_the_run_and_fails_no_image(run, tmp_path):
    class Fatal(Saliency):
        def attribute(self, inputs, target):
            super().attribute(inputs, target)
            raise RuntimeError("CUDA error: device-side assert triggered")

    with pytest.raises(OSError, match="The GPU failed"):
        run({"fatal": Fatal})
    assert not read_results(tmp_path / "out").failures


def test_a_reader_that_holds_the_run_up_is_named(run, monkeypatch):
    monkeypatch.setattr("captum_faithful.evaluation.database._SECONDS_BEFORE_WARNING", 0.01)
    reader = sqlite3.connect(run(limit=2).path, check_same_thread=False)
    reader.executescript("BEGIN; SELECT * FROM scores;")

    def leave(warning):
        said.append(str(warning))
        threading.Timer(0.05, reader.close).start()

    said = []
    monkeypatch.setattr("captum_faithful.evaluation.database.warn", leave)
    assert np.isfinite(table(run())).all()
    assert count(said, "Waiting for another program") == 1


@pytest.mark.parametrize("lost", [1, 300, 4096, 9000])
def test_a_file_that_was_cut_short_is_damaged(lost, run):
    path = run(metrics="deletion").path
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(ValueError, match="damaged"):
        write_report(path)


def test_the_report_spares_other_files_and_names_the_engine_for_greek(tmp_path):
    results = evaluate(
        photos(tmp_path / "p", 2),
        load_model(type("Ωμέγα", (TinyViT,), {})(), size=16, transform="imagenet"),
        "saliency",
        "area",
        out=tmp_path,
    )
    with pytest.warns(UserWarning, match="lualatex"):
        write_report(results)
    assert "lualatex" in (tmp_path / "tables.tex").read_text(encoding="utf-8").splitlines()[1]
    write(tmp_path / "scores.csv", "pupil,mark\n")
    assert main(["report", str(tmp_path)]) == 2
    assert (tmp_path / "scores.csv").read_text() == "pupil,mark\n"
