"""The large view, the filters and the style that all pages share, tried in Chromium."""

import jinja2
import pytest
from browser import PHONE, opened, scrolls_sideways
from PIL import Image

from captum_faithful.reporting.page import write_page
from captum_faithful.reporting.pictures import jpeg_url
from captum_faithful.reporting.wording import (
    counted,
    message_without_folders,
    name_without_folders,
)

NAMES = ['"><script>alert(1)</script>.png', "two  spaces قطة.png", "long" * 60 + ".png"]
TEMPLATE = """
{% from "reporting/macros.html.jinja" import count, picture %}
{% set title = names[0] %}
{% include "reporting/head.html.jinja" %}
<a href="#list" data-set="kind=cat">Cats</a>
<section id="list" data-filtered>
<select data-filter="kind"><option value="">All<option>cat<option>dog</select>
<select data-filter="size"><option value="">All<option>1<option>11</select>
<p><span data-shown></span> of {{ count(names | length, "image") }}</p>
<div class="pictures">
{% for kinds, size, heat_url in [("cat", 1, url), ("dog", 11, none), ("dog cat", 11, url)] %}
{% set name = names[loop.index0] %}
<figure data-item data-kind="{{ kinds }}" data-size="{{ size }}">
{{ picture(url, heat_url, name, "Of " ~ name) }}<figcaption><bdi>{{ name }}</bdi></figcaption>
</figure>
{% endfor %}
</div>
</section>
<section>{{ picture(url, url, "elsewhere.png", "") }}</section>
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    own_loader = jinja2.DictLoader({"small": TEMPLATE})
    loader = jinja2.ChoiceLoader([own_loader, jinja2.PackageLoader("captum_faithful", "")])
    monkeypatch.setattr(jinja2, "PackageLoader", lambda *_: loader)
    path = tmp_path / "page.html"
    write_page(path, "small", names=NAMES, url=jpeg_url(Image.new("RGB", (32, 24), "red")))
    return path


def test_the_large_view_by_keyboard_and_by_mouse(path):
    with opened(path) as page:
        dialog = page.locator("dialog")
        name = dialog.locator(".name")
        first_picture = page.locator(".picture").first
        first_picture.press("Enter")
        assert name.inner_text() == NAMES[0]
        assert dialog.locator(".caption").inner_text() == f"Of {NAMES[0]}"
        photo_box = dialog.locator(".photo").bounding_box()
        assert photo_box["width"] > 3 * first_picture.bounding_box()["width"]
        assert dialog.locator(".map").bounding_box() == photo_box
        assert "no map" not in dialog.inner_text()

        dialog.get_by_role("slider").fill("20")
        assert dialog.locator(".map").evaluate("map => getComputedStyle(map).opacity") == "0.2"
        page.keyboard.press("ArrowRight")
        assert name.inner_text() == NAMES[1]
        assert "This image has no map." in dialog.inner_text()
        assert dialog.locator(".map").is_hidden()
        assert dialog.locator("input").is_hidden()

        # The steps go round within the section.
        page.keyboard.press("ArrowLeft")
        page.keyboard.press("ArrowLeft")
        assert name.inner_text() == NAMES[2]
        page.keyboard.press("Escape")
        assert dialog.is_hidden()
        assert first_picture.evaluate("picture => picture === document.activeElement")

        first_picture.click()
        dialog.get_by_label("Next picture").click()
        assert name.inner_text() == NAMES[1]
        dialog.get_by_text("Close").click()
        assert dialog.is_hidden()


def test_the_filters_combine_and_a_link_sets_them(path):
    with opened(path) as page:
        shown_names = page.locator("[data-item]:visible bdi")
        assert page.inner_text("#list p") == "3 of 3 images"
        page.select_option("[data-filter=size]", "1")
        assert shown_names.all_inner_texts() == NAMES[:1]
        page.select_option("[data-filter=kind]", "dog")
        assert page.inner_text("[data-shown]") == "0"

        page.get_by_text("Cats").click()
        assert shown_names.all_inner_texts() == [NAMES[0], NAMES[2]]
        assert page.inner_text("[data-shown]") == "2"
        page.locator(".picture").first.click()
        page.keyboard.press("ArrowRight")
        assert page.inner_text("dialog .name") == NAMES[2]


def test_a_dark_phone_shows_whole_names_and_runs_no_other_script(path):
    path.write_text(path.read_text("utf-8") + "<script>window.ran = true</script>", "utf-8")
    with opened(path, PHONE, dark=True) as page:
        assert page.locator("figcaption").all_inner_texts() == NAMES
        assert not scrolls_sideways(page)
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert background == "rgb(21, 24, 28)"
        page.locator(".picture").nth(2).click()
        assert page.locator("dialog").evaluate("view => view.scrollWidth <= view.clientWidth")

        assert page.evaluate("window.ran") is None
        assert "Content Security Policy" in page.problems.pop()


def test_a_page_without_a_script_is_replaced_and_a_strangers_is_not(path):
    path.write_text("""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">""")
    write_page(path, "reporting/head.html.jinja", title="New")
    assert "<title>New</title>" in path.read_text("utf-8")
    path.write_text("<h1>Mine</h1>")
    with pytest.raises(ValueError, match="another kind"):
        write_page(path, "reporting/head.html.jinja", title="New")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((1, "class"), "1 class"),
        ((0, "class"), "0 classes"),
        ((1200, "image"), "1,200 images"),
        ((2, "property"), "2 properties"),
        ((2, "overlay"), "2 overlays"),
        ((2, "person", "people"), "2 people"),
    ],
)
def test_plurals(arguments, expected):
    assert counted(*arguments) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("/home/a b/net.onnx", "net.onnx"),
        (r"C:\Users\a\net.onnx", "net.onnx"),
        ("python:/home/a/mine.py:build (v2.pt)", "python:mine.py:build (v2.pt)"),
        ("hf:google/vit-base", "hf:google/vit-base"),
        ("</b>a/b", "</b>a/b"),
    ],
)
def test_a_name_loses_only_absolute_folders(name, expected):
    assert name_without_folders(name) == expected


def test_a_message_loses_only_absolute_folders():
    message = "Cannot read /a b/photos/cat/1.png, or '/etc/x/y.json'. See https://a.org/b/c or 1/2."
    expected = "Cannot read photos/cat/1.png, or 'y.json'. See https://a.org/b/c or 1/2."
    assert message_without_folders(message, {"root": "/a b/photos"}) == expected
