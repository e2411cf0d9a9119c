"""A results file of format 1 whose run was stopped half-way is reported on, and finished."""

import csv
import shutil

import numpy as np
import pytest
from evaluated import table
from layouts import FIXTURES
from PIL import Image
from toys import TinyViT, may_warn

from captum_faithful import evaluate, inspect_model, load_model, read_results, write_report

FAST_MHE = "mhe:n_samples=64"
UNCALIBRATED_COIBA = "coiba:n_updates=3,preset=paper"


def write_photos(folder):
    """Uncompressed and without resampling, so that their checksums are the same everywhere."""
    folder.mkdir()
    rows, columns = np.indices((72, 72))
    for n in range(4):
        channels = [(rows * (n + 2) + columns * k * (3 - n)) % 256 for k in (1, 2, 3)]
        Image.fromarray(np.stack(channels, -1).astype(np.uint8)).save(folder / f"{n}.ppm")
    return folder


def finish(photos, out, *wanted, **options):
    model = load_model("python:test_resuming:network", size=72, transform="imagenet", device="cpu")
    return evaluate(photos, model, *wanted, out=out, show_progress=False, **options)


def network():
    return TinyViT(patch=12)


@pytest.fixture
def out(tmp_path):
    return copy_of("half-finished", tmp_path)


def copy_of(fixture, folder):
    (folder / "out").mkdir()
    shutil.copy(FIXTURES / f"results-v1-{fixture}.sqlite", folder / "out/results.sqlite")
    return folder / "out"


def means(out):
    write_report(out)
    with (out / "summary.csv").open(newline="") as file:
        rows = csv.DictReader(file)
        return {f"{r['method']} {r['metric']}": [r["mean"], r["n"]] for r in rows}


def test_it_is_reported_on(out, check_numbers):
    check_numbers("results", "half-finished", means(out))


@may_warn(r".*\(First for ")
def test_it_is_finished(out, tmp_path, stored):
    before, photos = read_results(out), write_photos(tmp_path / "photos")
    done = np.isfinite(table(before))
    assert done.all((1, 2)).tolist() == [True, True, False, False]
    seconds = before.diagnostics(before.methods[0])["seconds"]
    # The stored maps of CoIBA were made with other noise, so they alone are made again.
    with pytest.raises(ValueError, match=f"New results of {UNCALIBRATED_COIBA} cannot join"):
        finish(photos, out)
    is_kept = np.array(before.methods) != UNCALIBRATED_COIBA
    done &= is_kept[:, None]
    after = finish(photos, out, redo=UNCALIBRATED_COIBA)
    assert not after.failures
    assert after.methods == before.methods
    assert np.array_equal(table(after)[done], table(before)[done])
    assert np.array_equal(after.diagnostics(after.methods[0])["seconds"][:2], seconds[:2])
    scores = table(finish(photos, out, None, "average_drop"))  # also from the release's maps
    released = np.reshape(stored("results", "finished", {"scores": scores})["scores"], scores.shape)
    tolerance = 2e-3 * np.abs(released).max()
    np.testing.assert_allclose(scores[:, is_kept], released[:, is_kept], atol=tolerance)


@may_warn(r".*\(First for ")
@pytest.mark.parametrize("fixture", ["begun-by-0.1", "begun-by-0.2"])
def test_the_maps_of_a_changed_preset_stay_readable_and_are_never_pooled(fixture, tmp_path):
    out, photos = copy_of(fixture, tmp_path), write_photos(tmp_path / "photos")
    before = read_results(out)
    old_map = before.map(FAST_MHE, before.images[0])
    with pytest.raises(ValueError, match=f"--redo {FAST_MHE}"):
        finish(photos, out)
    assert read_results(out).images == before.images
    # Another metric may still judge the old maps, and that must not vouch for them.
    assert np.isfinite(table(finish(photos, out, None, "area", limit=1))).all()
    with pytest.raises(ValueError, match="gives other results"):
        finish(photos, out)
    assert read_results(out).map(FAST_MHE, before.images[0]).equal(old_map)
    redone = finish(photos, out, redo=FAST_MHE)
    fresh = finish(photos, tmp_path / "fresh", redone.methods, redone.metrics)
    np.testing.assert_allclose(table(redone), table(fresh), atol=1e-5)


@may_warn(r".*\(First for ")
def test_a_method_that_has_not_changed_goes_on_after_an_upgrade(tmp_path):
    out, photos = copy_of("begun-by-0.2", tmp_path), write_photos(tmp_path / "photos")
    before = read_results(out).scores("random", read_results(out).metrics[0])
    results = finish(photos, out, "random")
    after = results.scores("random", results.metrics[0])
    assert np.array_equal(after[:1], before)
    assert np.isfinite(after).all()


def test_an_earlier_inspection_opens_and_is_known_for_one(tmp_path):
    out = copy_of("inspection-by-0.2", tmp_path)
    results = read_results(out)
    assert (results.predictions >= 0).tolist() == [True, True]
    assert np.isfinite(results.diagnostics("mhe-e:n_samples=48")["seconds"]).any()
    with pytest.raises(ValueError, match="holds an inspection"):
        finish(write_photos(tmp_path / "photos"), out, "random")


@may_warn(r".*\(First for ")
def test_an_earlier_inspection_resumes(tmp_path):
    out = copy_of("inspection-by-0.2", tmp_path)
    earlier = read_results(out)
    confidences = dict(zip(earlier.images, earlier.confidences, strict=True))
    model = load_model("python:test_resuming:network", size=72, transform="imagenet", device="cpu")
    photos = write_photos(tmp_path / "photos")
    results = inspect_model(photos, model, out=out, method="saliency", show_progress=False).results
    assert confidences.items() < dict(zip(results.images, results.confidences, strict=True)).items()
    assert set(results.methods) == {"mhe-e:n_samples=48", "saliency"}
