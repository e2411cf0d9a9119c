import os
from pathlib import Path

import matplotlib
import pytest
import torch
from hypothesis import settings

from captum_coiba import calibration

matplotlib.use("Agg")
torch.set_num_threads(1)  # the toy models are too small to gain from more
settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTUM_FAITHFUL_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _synthetic_images_drawn_once():
    """CoIBA's synthetic images are fixed, and drawing them for every toy takes a minute in all."""
    draw = calibration._dead_leaves
    images = {}

    def draw_once(shape, generator):
        key = (tuple(shape), generator.initial_seed(), torch.get_default_dtype())
        if key not in images:
            images[key] = draw(shape, generator)
        return images[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(calibration, "_dead_leaves", draw_once)
        yield


def folder_from(variable):
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to run this test")
    return Path(os.environ[variable])


@pytest.fixture
def reference():
    """The authors' maps: images/, maps.npz and figures.json."""
    return folder_from("CAPTUM_FAITHFUL_REFERENCE")


@pytest.fixture
def data():
    """Samples of the real data sets."""
    return folder_from("CAPTUM_FAITHFUL_DATA")
