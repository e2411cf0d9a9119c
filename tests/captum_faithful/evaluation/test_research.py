"""A researcher's own metric and data set, a second try, and a paper's table and figure."""

import pickle
import shutil
import subprocess

import numpy as np
import pytest
import torch
from captum.attr import InputXGradient, Saliency
from evaluated import TOY_RUN, table, toy
from layouts import photos
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from toys import TinyViT, images, may_warn
from warned import BASELINE_SUFFICES, FIRST_SEEN, NO_CLASS_NAMES, prints

import captum_metrics as metrics
from captum_faithful import evaluate, plot_maps, read_results, register_metric, write_report
from captum_faithful.cli import main
from captum_faithful.datasets.pytorch import from_pytorch
from captum_faithful.evaluation.metric_table import METRICS
from captum_faithful.reporting.tables import Column, score_tables

pytestmark = may_warn(BASELINE_SUFFICES, FIRST_SEEN, NO_CLASS_NAMES)
X, LABELS = images(6), torch.tensor([0, 1, 2, 3, 0, 1])


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setitem(METRICS, "mine", None)  # so that it is gone after the test

    def run(methods="saliency", scores="dis", data=TensorDataset(X, LABELS), out="out", **options):  # noqa: B008
        return evaluate(
            data, toy(class_names=list("abcd")), methods, scores, out=tmp_path / out, **options
        )

    return run


def in_order(results, values):
    return values[np.argsort(np.array(results.images, int))]


def test_tensors_are_the_models_input_and_labels_its_classes(run):
    results = run(target="true")
    maps = Saliency(TinyViT()).attribute(X.clone().requires_grad_(), target=LABELS)
    expected = metrics.dis(TinyViT(), X, maps, target=LABELS)
    assert np.allclose(in_order(results, results.scores("saliency", "dis")), expected, atol=1e-5)
    assert in_order(results, results.labels).tolist() == LABELS.tolist()


def test_an_image_folder_scores_as_its_folder_does(run, tmp_path):
    folder = photos(tmp_path / "photos", 8, list("abcd"))
    found = [
        table(run(data=data, out=out, target="true"))
        for out, data in {"a": folder, "b": ImageFolder(folder)}.items()
    ]
    assert np.allclose(*(np.sort(scores.ravel()) for scores in found), atol=1e-5)


def test_an_item_travels_without_its_data_set():
    sample = from_pytorch(TensorDataset(images(500)), "abcd").samples[7]
    packed = pickle.dumps(sample)
    assert len(packed) < 10_000
    assert torch.equal(pickle.loads(packed)._image(True, None), images(500)[7])


def test_data_sets_that_cannot_be_evaluated(run, tmp_path):
    jitter = transforms.ColorJitter(0.5)
    with pytest.raises(ValueError, match="augmentation"):
        run(data=ImageFolder(photos(tmp_path / "photos", 4, list("abcd")), jitter))
    with pytest.raises(TypeError, match=r"pass its \.dataset"):
        run(data=DataLoader(X))
    with pytest.raises(ValueError, match="Pass its size"):
        run(data=images(2, (3, 8, 8)))


@pytest.mark.parametrize("takes_batches", [True, False])
def test_a_registered_metric_is_scored_and_reported_without_its_code(takes_batches, run):
    def mine(model, inputs, attributions, target, power=1):
        found = model(inputs * attributions).gather(1, target[:, None])[:, 0] ** power
        return found if takes_batches else found[0].item()

    register_metric("mine", mine, higher_is_better=False)
    results = run(scores=["mine", "mine:power=2"])
    maps = torch.stack([results.map("saliency", str(n)) for n in range(6)])[:, None]
    expected = TinyViT()(X * maps)[range(6), TinyViT()(X).argmax(1)].detach()
    assert np.allclose(in_order(results, results.scores("saliency", "mine")), expected, atol=1e-4)
    assert np.allclose(table(results)[..., 0] ** 2, table(results)[..., 1])
    del METRICS["mine"]
    assert "mine\N{NO-BREAK SPACE}↓" in write_report(results.path).read_text(encoding="utf-8")
    with pytest.raises(ValueError, match="built in"):
        register_metric("dis", mine, higher_is_better=True)


@pytest.mark.parametrize(
    ("label", "cause"), [("mine:power=2,shaer=1", "unexpected .* 'shaer'"), ("mine", "'power'")]
)
def test_a_registered_metric_with_wrong_options_is_refused_before_any_map(label, cause, run):
    def mine(model, inputs, attributions, target, power):
        return attributions.flatten(1).amax(1) ** power

    def never_built(model):
        pytest.fail("The method was started.")

    register_metric("mine", mine, higher_is_better=True)
    with pytest.raises(ValueError, match=f"cannot be called: .*{cause}"):
        run({"method": never_built}, scores=[label])
    del METRICS["mine"]


def test_redo_makes_one_method_again(run):
    before = run({"mine": Saliency, "other": Saliency})
    seconds = before.diagnostics("other")["seconds"]
    with pytest.raises(ValueError, match="another configuration"):
        run({"mine": InputXGradient}, redo="mine", seed=1)
    assert np.array_equal(table(read_results(before.path)), table(before))
    after = run({"mine": InputXGradient}, redo="mine")
    assert np.array_equal(table(after)[:, 0], table(run({"x": InputXGradient}, out="x"))[:, 0])
    assert np.array_equal(after.diagnostics("other")["seconds"], seconds)


@prints(FIRST_SEEN)
def test_drop_leaves_the_others_as_they_were(tmp_path):
    command = ["evaluate", str(photos(tmp_path / "p", 3)), "--out", str(tmp_path), *TOY_RUN]
    main(
        [*command, "--method", "random", "saliency", "edges", "--metric", "area", "dis", "deletion"]
    )
    before = read_results(tmp_path)
    heat, curve = before.map("edges", "0.png"), before.parts("edges", "deletion")[1]
    assert main([*command, "--drop", "Random", "dis"]) == 0
    after = read_results(tmp_path)
    assert (after.methods, after.metrics) == (["saliency", "edges"], ["area", "deletion"])
    assert np.array_equal(table(after), table(before)[:, 1:, ::2])
    assert torch.equal(after.map("edges", "0.png"), heat)
    assert np.array_equal(after.parts("edges", "deletion")[1], curve)
    assert main([*command, "--drop", "nothing"]) == 2


def test_a_data_frame_and_a_figure_hold_the_results(run):
    results = run(["saliency", "occlusion"])
    frame = results.to_pandas().set_index(["method", "image"])
    assert np.array_equal(frame.loc["occlusion", "dis"], results.scores("occlusion", "dis"))
    assert frame.loc[("saliency", "3"), "label"] == 3
    drawn = plot_maps(results, ["4", "2"]).axes[4].images[1].get_array()
    heat = results.map("saliency", "2")
    assert np.corrcoef(drawn.ravel(), heat.ravel())[0, 1] > 0.999


def test_ties_are_by_a_paired_test():
    best, wobble = np.arange(10.0), np.resize([1, -0.9], 10)
    values = {"best": best, "always a little less": best - 0.1, "tied": best - wobble}
    (rows,) = (t.rows for t in score_tables([Column("score", "", True, values)], 10))
    assert [(cell.bold, cell.tied) for (cell,) in rows.values()][1:] == [
        (False, False),
        (False, True),
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_tables_compile_alone_and_in_a_paper(run):
    folder = write_report(run(["saliency", "random"], ["dis", "deletion:steps=4"])).parent
    paper = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{tables}\end{document}"
    )
    (folder / "paper.tex").write_text(paper)
    for name in ("tables", "paper"):
        subprocess.run(["pdflatex", "-halt-on-error", name], cwd=folder, check=True, input=b"")
        assert (folder / f"{name}.pdf").stat().st_size > 10_000
