"""The report's figures, and that the user's text stays text in each of its files."""

import csv
import re
import shutil
from html.parser import HTMLParser

import numpy as np
from evaluated import METHODS, METRICS, TOY_RUN, toy
from layouts import FIXTURES, photo, photos, write
from scipy import stats
from toys import may_warn
from warned import FAILURES, FIRST_SEEN, ORDER_IGNORED, prints

from captum_faithful import evaluate, read_results, write_report
from captum_faithful.cli import main


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.pieces = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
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
    assert f"{max(gain('random')):.3f} class" in page.text.rpartition("random Best")[2][:20]
    assert all(address.startswith(("data:", "#")) for address in page.addresses)

    scores = rows(out / "scores.csv")
    assert list(scores[0]) == ["image", "method", *METRICS, "dis"]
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
    assert "script" not in page.tags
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
    assert "ZeroDivisionError" in Page(write_report(tmp_path)).text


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
