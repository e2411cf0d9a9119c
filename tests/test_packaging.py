"""The built wheel, imported from outside the checkout beside a user's own `metrics`."""

import os
import subprocess
import sys
import zipfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
OURS = """
import sys
import captum_coiba, captum_metrics, captum_mhe.baselines, torch
assert captum_metrics.__file__.startswith(sys.argv[1]), captum_metrics.__file__
assert captum_metrics.area(torch.eye(4)[None]) == 0.25
assert not {"timm", "open_clip", "transformers"} & set(sys.modules)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_the_packages_and_no_tests(installed):
    packages = {path.parent.name for path in installed.glob("*/py.typed")}
    assert packages == {path.name for path in installed.iterdir() if "dist-info" not in path.name}
    assert len(packages) == 6
    assert {path.name for path in installed.rglob("*.jpg")} == {"cat.jpg", "coffee.jpg"}


@pytest.mark.parametrize(
    ("files", "program"),
    [
        (["metrics.py"], f"{OURS}\nimport metrics; assert metrics.mine"),
        (
            ["metrics/iou.py", "metrics/area.py"],
            "from metrics.iou import mine; from metrics import area, pnn; assert area.mine"
            f"{OURS}\nassert pnn is captum_metrics.pnn",
        ),
    ],
)
def test_beside_a_users_metrics(installed, tmp_path, files, program):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine = True")
    done = subprocess.run(
        [sys.executable, "-c", program, installed],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(installed)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("package", ["captum_faithful", "captum_mhe", "captum_coiba", "metrics"])
def test_the_version_is_the_one_that_is_installed_and_described(package):
    found = import_module(package).__version__
    assert found == version("captum-faithful")
    assert f"## {found}\n" in (Path(__file__).parents[1] / "CHANGELOG.md").read_text("utf-8")
