import os
from pathlib import Path

import matplotlib
import pytest
import torch
from hypothesis import settings

matplotlib.use("Agg")
torch.set_num_threads(1)  # the toy models are too small to gain from more
settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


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
