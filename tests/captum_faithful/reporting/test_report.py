"""The report's figures, and that the user's text stays text in each of its files."""

import csv
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from browser import PHONE, opened, scrolls_sideways
from captum.attr import InputXGradient, Saliency
from evaluated import METHODS, METRICS, TOY_RUN, toy
from layouts import FIXTURES, photo, photos, write
from scipy import stats
from toys import may_warn
from warned import FAILURES, FIRST_SEEN, ORDER_IGNORED, prints

from captum_faithful import evaluate, read_results, write_report
from captum_faithful.cli import main
from captum_faithful.evaluation.metric_table import BUILT_IN, MEANINGS
from captum_faithful.reporting.charts import confidence_lines
from captum_faithful.reporting.tables import Column, confidence_table


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.pieces = [], [], []
        self.feed(path.read_text(encoding="utf-8").replace("<wbr>", ""))
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.pieces.append(data)


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def with_interval(values, sign=""):
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    return f"{values.mean():{sign}.3f} ± {(high - low) / 2:.3f}"


@prints(ORDER_IGNORED, FAILURES, FIRST_SEEN)
def test_the_figures_and_what_is_missing_from_them(tmp_path, capsys):
    write(photos(tmp_path / "photos", 7) / "broken.jpg", "")
    out = tmp_path / "out"
    start = ["evaluate", str(tmp_path / "photos"), "--out", str(out), *TOY_RUN]
    assert main([*start, "--method", *METHODS, "--metric", *METRICS, "dis"]) == 1
    assert "(n=7)" in capsys.readouterr().out
    main([*start, "--method", "saliency", "--limit", "3"])
    assert main(["report", str(out), "--reference", "random"]) == 0
    results, page = read_results(out), Page(out / "report.html")
    known = np.isfinite(results.confidences)

    def gain(method):
        return (results.scores(method, METRICS[2]) - results.scores(method, METRICS[1]))[known]

    assert f"{with_interval(gain(METHODS[1]))} n = 7" in page.text
    assert with_interval(gain(METHODS[1]) - gain("random"), "+") in page.text
    assert with_interval(results.parts("random", "pnn")[1][known, 1]) in page.text
    assert "dis before fitting" in page.text
    assert "random 7 0 1 0 saliency" in page.text  # complete, undefined, failed, to do
    assert re.search("Cannot read .*broken.jpg", page.text)
    best_of_coiba = page.text.rpartition(f"{METHODS[1]} Best")[2][:20]
    assert f"{max(gain(METHODS[1])):.3f} class" in best_of_coiba
    assert "random Best" not in page.text
    assert str(tmp_path) not in page.text
    assert f"saliency {np.nanmean(results.scores('saliency', 'dis')):.3f} too few" in page.text
    assert MEANINGS["pnn"] in page.text
    assert all(address.startswith(("data:", "#")) for address in page.addresses)

    scores = rows(out / "scores.csv")
    difference = "insertion - deletion:steps=4"
    derived = [difference, "dis before fitting", "P_dec", "N_inc", "N_mid"]
    assert list(scores[0]) == ["image", "method", *METRICS, "dis", *derived]
    assert {row["metric"] for row in rows(out / "summary.csv")} == set(list(scores[0])[2:])
    of_random = [row for row in scores if row["method"] == "random" and row["pnn"]]
    assert np.allclose([float(row[difference]) for row in of_random], gain("random"))
    assert {row[difference] for row in scores if row["image"] == "broken.jpg"} == {""}
    found = [float(row["pnn"] or "nan") for row in scores if row["method"] == "random"]
    assert np.allclose(found, results.scores("random", "pnn"), equal_nan=True)
    (summary,) = (
        r for r in rows(out / "summary.csv") if (r["method"], r["metric"]) == ("random", "pnn")
    )
    interval = stats.ttest_1samp(results.scores("random", "pnn")[known], 0).confidence_interval()
    assert np.allclose([float(summary[key]) for key in ("low", "high", "n")], [*interval, 7])
    assert [row["image"] for row in rows(out / "failures.csv")] == ["broken.jpg"]
    mean, margin = with_interval(gain(METHODS[1])).split(" ± ")
    assert re.search(rf"{mean}}}? \\pm {margin}\$ \(\$n=7\$\)", (out / "tables.tex").read_text())


@may_warn(FAILURES, "The tables hold letters")
def test_the_users_text_stays_text(tmp_path):
    names = ["<script>alert(1)", "=1+1", "'); DROP TABLE scores;--", "$\\input{x}$ & 猫"]
    root, out = photos(tmp_path / "photos", 4, names), tmp_path / "a?b#c %41"
    write(root / names[1] / '@"><img src=x>.png', "")
    photo(root / names[0] / "\udcff.png")
    model = toy(class_names=names)
    object.__setattr__(model, "name", names[0] + names[3])
    method = "python:evaluated:Fussy:orders=$\\bad<script>_%"
    results = evaluate(root, model, [method, "random"], METRICS, out=out, target="true")
    page = Page(write_report(results))
    assert len(results.failures) == 1
    assert all(name in page.text for name in [*names, method, '"><img src=x>', "\\udcff.png"])
    assert page.tags.count("script") == 1
    assert "x" not in page.addresses
    assert {row["class"] for row in rows(out / "maps.csv")} == {names[0], "'=1+1", *names[2:]}
    for path in out.glob("*.csv"):
        assert not any(cell.startswith(("=", "@")) for row in rows(path) for cell in row.values())
    latex = (out / "tables.tex").read_text(encoding="utf-8")
    assert r"\textless{}script\textgreater{}alert(1)\$\textbackslash{}input\{x\}\$ \& " in latex
    assert r"\$\textbackslash{}bad\textless{}script\textgreater{}\_\%" in latex


@may_warn(FAILURES)
def test_a_run_in_which_a_method_never_worked_still_has_a_report(tmp_path):
    photo(tmp_path / "photos/only.png")
    metrics = ["area", "sensitivity_n:n_sets=3"]
    evaluate(tmp_path / "photos", toy(), "python:test_report:Broken", metrics, out=tmp_path)
    page = Page(write_report(tmp_path))
    assert "ZeroDivisionError" in page.text
    assert "There is no winner." in page.text
    assert "1 images" not in page.text


class Broken:
    def __init__(self, model):
        self.model = model

    def attribute(self, inputs, target):
        self.model(inputs)
        return 1 / 0


def test_version_1_gives_a_report(tmp_path):
    shutil.copy(FIXTURES / "results-v1.sqlite", tmp_path)
    assert "coffee.jpg" in Page(write_report(tmp_path / "results-v1.sqlite")).text
    assert main(["report", str(tmp_path / "nothing")]) == 2


@pytest.mark.parametrize(
    ("names", "n_images", "verdict"),
    [
        ("a", 5, "a is the only method with scores"),
        ("ab", 2, "a comes first, but there are too few images to tell it from b"),
        ("ab", 5, "a and b tie for first place"),
    ],
)
def test_no_winner_is_claimed_without_a_lead(tmp_path, names, n_images, verdict):
    root = photos(tmp_path / "photos", n_images)
    results = evaluate(root, toy(), dict.fromkeys(names, Saliency), "area", out=tmp_path / "out")
    page = Page(write_report(results))
    assert verdict in page.text
    assert ("±" in page.text) == (n_images == 5)


def test_every_metric_is_explained():
    assert list(MEANINGS) == list(BUILT_IN)


def test_no_line_goes_through_a_bin_of_one_image():
    confidences = np.array([0.05, *[0.95] * 5])
    column = Column("score", "", True, {"method": np.array([9.0, 1, 2, 3, 4, 5])})
    (line,) = confidence_lines(confidence_table(column, confidences))
    assert line[~np.isnan(line)] == pytest.approx([3])


# This gives the text of each number that an edge of its table's window, or the names, would cut.
CUT_NUMBERS = """window => {
    const left = window.querySelector("th").getBoundingClientRect().right;
    const right = window.getBoundingClientRect().right;
    const isCut = cell => {
        const text = document.createRange();
        text.selectNodeContents(cell);
        const box = text.getBoundingClientRect();
        return [left, right].some(edge => box.left < edge - 1 && edge + 1 < box.right);
    };
    return [...window.querySelectorAll("td")].filter(isCut).map(cell => cell.textContent);
}"""


@may_warn("The tables hold letters")
def test_the_report_on_a_phone(tmp_path):
    names = ["<img src=x>", "two  spaces", "قطة 1", "long" * 50]
    root = photos(tmp_path / "my photos", 8, names)
    model = toy(class_names=names)
    object.__setattr__(model, "name", str(tmp_path / "net.onnx"))
    object.__setattr__(model, "_checkpoint", "v2.pt")
    methods = {"a_long_name_" * 5: Saliency, "other": InputXGradient}
    results = evaluate(root, model, methods, METRICS, out=tmp_path / "out", target="true")
    path = write_report(results)
    assert str(tmp_path) not in path.read_text("utf-8")

    with opened(path, PHONE) as page:
        title = page.inner_text("h1")
        assert re.fullmatch(r"net.onnx \(v2.pt\) on my photos, \d{4}-\d\d-\d\d", title)
        verdict = page.locator(".verdict")
        assert "its lead over" in verdict.inner_text()
        box = verdict.bounding_box()
        assert box["y"] + box["height"] < PHONE[1]
        assert not scrolls_sideways(page)
        assert set(names) <= set(page.locator("#gallery bdi").all_inner_texts())
        assert page.locator(".legend").first.locator("bdi").all_inner_texts() == list(methods)

        table = page.locator(".scroll", has_text="P_dec").first
        for distance in (0, 90, 1000):
            table.evaluate("(table, distance) => table.scrollTo(distance, 0)", distance)
            assert table.evaluate(CUT_NUMBERS) == []
        assert table.evaluate("table => table.scrollLeft") > 0
        assert (
            table.locator("th", has_text="other").bounding_box()["x"] == table.bounding_box()["x"]
        )

        picture = page.locator(".picture").first
        picture.click()
        assert page.inner_text("dialog .name") in results.images
        assert page.locator("dialog .map").is_visible()
