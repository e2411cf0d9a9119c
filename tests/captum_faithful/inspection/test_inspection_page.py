"""The inspection's page works in Chromium. Its class and file names are hostile."""

import shutil
import warnings

import pytest
from browser import DESKTOP, PHONE, opened, scrolls_sideways
from tagged import NAMES, file_name, folder, inspect, model, scenes
from torchvision.transforms.functional import to_pil_image
from warned import FIRST_SEEN


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """This page has five mistakes: three in the second class, two of them with the tag."""
    root = folder(tmp_path_factory.mktemp("data"), "corner")
    for number in (0, 2, 8):
        shutil.move(root / file_name(number), root / NAMES[1] / f"odd  {number}.png")
    for number in (65, 67):
        to_pil_image(scenes(n_images=68)[number][0]).save(root / NAMES[0] / f"{number}.png")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", FIRST_SEEN)
        return inspect(root, model(), tmp_path_factory.mktemp("out")).page


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE])
def test_the_first_screen_holds_the_whole_verdict(path, viewport):
    with opened(path, viewport) as page:
        verdict = page.locator("section.verdict")
        assert f"The model takes a mark as a sign of “{NAMES[0]}”" in verdict.inner_text()
        assert "What to do" in verdict.inner_text()
        box = verdict.bounding_box()
        assert box["y"] + box["height"] < viewport[1]
        assert not scrolls_sideways(page)


def test_every_mistake_is_within_reach_of_the_filters_and_the_large_view(path):
    with opened(path) as page:
        shown = page.locator("#mistakes [data-item]:visible")
        assert shown.count() == 5
        page.select_option("[data-filter=class]", "1")
        assert shown.count() == 3
        page.select_option("[data-filter=prediction]", "1")
        assert shown.count() == 0
        page.get_by_text("Show the 2 mistakes among them").click()
        assert shown.count() == 2

        shown.first.locator("button").press("Enter")
        first_text = page.locator("dialog[open]").inner_text()
        assert f"{NAMES[1]}/odd  " in first_text
        page.keyboard.press("ArrowRight")
        assert page.locator("dialog[open]").inner_text() != first_text
        page.keyboard.press("Escape")
        assert page.locator("dialog[open]").count() == 0


def test_names_stay_text_and_no_path_is_shown(path):
    with opened(path) as page:
        assert page.locator("img[src=x]").count() == 0
        page.get_by_text("The 26 files").click()
        assert file_name(4) in page.locator("#finding-1").inner_text()
    assert str(path.parents[1]) not in path.read_text(encoding="utf-8")
