"""A results file of format 1 whose run was stopped half-way is reported on, and finished."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from evaluated import table
from PIL import Image
from toys import TinyViT, may_warn

from captum_faithful import evaluate, load_model, read_results, write_report

HALF_FINISHED = Path(__file__).parents[1] / "fixtures" / "results-v1-half-finished.sqlite"


def write_photos(folder):
    """Uncompressed and without resampling, so that their checksums are the same everywhere."""
    folder.mkdir()
    rows, columns = np.indices((72, 72))
    for n in range(4):
        channels = [(rows * (n + 2) + columns * k * (3 - n)) % 256 for k in (1, 2, 3)]
        Image.fromarray(np.stack(channels, -1).astype(np.uint8)).save(folder / f"{n}.ppm")
    return folder


def finish(photos, out, *wanted):
    model = load_model("python:test_resuming:network", size=72, transform="imagenet", device="cpu")
    return evaluate(photos, model, *wanted, out=out, show_progress=False)


def network():
    return TinyViT(patch=12)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    shutil.copy(HALF_FINISHED, tmp_path / "out/results.sqlite")
    return tmp_path / "out"


def means(out):
    write_report(out)
    with (out / "summary.csv").open(newline="") as file:
        rows = csv.DictReader(file)
        return {f"{r['method']} {r['metric']}": [r["mean"], r["n"]] for r in rows}


def test_it_is_reported_on(out, check_numbers):
    check_numbers("results", "half-finished", means(out))


@may_warn("CoIBA calibrated itself", "These results were begun", r".*\(First for ")
def test_it_is_finished(out, tmp_path, check_numbers):
    before, photos = read_results(out), write_photos(tmp_path / "photos")
    done = np.isfinite(table(before))
    assert done.all((1, 2)).tolist() == [True, True, False, False]
    seconds = before.diagnostics(before.methods[0])["seconds"]
    after = finish(photos, out)
    assert not after.failures
    assert np.array_equal(table(after)[done], table(before)[done])
    assert np.array_equal(after.diagnostics(after.methods[0])["seconds"][:2], seconds[:2])
    after = finish(photos, out, None, "average_drop")  # also from the maps that the release stored
    check_numbers("results", "finished", {"scores": table(after)}, tolerance=2e-3)
