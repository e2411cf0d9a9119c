"""`evaluate`: its scores, resuming and adding, conflicts and failures."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from evaluated import METHODS, METRICS, table, toy, wide
from layouts import FIXTURES, STINGRAY, kaggle, photo, photos, voc, write
from PIL import Image
from torch.testing import assert_close
from toys import TinyViT, Wrapped, caught, count, images, may_warn, snapshot
from warned import FAILURES, FIRST_SEEN, NO_CLASS_NAMES, ORDER_IGNORED, WEAK_EVIDENCE

import captum_metrics as m
from captum_coiba import CoIBA
from captum_common.maps import min_max
from captum_faithful import evaluate, load_model, read_image, read_results
from captum_faithful.datasets.imagenet import imagenet_classes, subset_wnids
from captum_faithful.evaluation.database import NativeMap
from captum_faithful.evaluation.store import open_store
from captum_faithful.methods.runner import MethodRunner
from captum_faithful.methods.table import parse_variant
from captum_mhe import MHE


@pytest.fixture
def run(tmp_path):
    photos(tmp_path / "photos")

    def run(methods="random", metrics="area", dataset="photos", model=None, out="out", **options):
        place = {"out": tmp_path / out, "show_progress": False}
        return evaluate(tmp_path / dataset, model or toy(), methods, metrics, **place, **options)

    return run


@may_warn(*WEAK_EVIDENCE, ORDER_IGNORED)
def test_the_scores_are_those_of_the_library(run, tmp_path):
    model, metrics = toy(), [*METRICS, "dis", "area", "road:levels=0.5", "deletion:baselines=black"]
    before = snapshot(model.module)
    results = run(METHODS, metrics, model=model, seed=3, limit=2)
    assert snapshot(model.module) == before
    network = model.module
    x = model.preprocess(*(read_image(tmp_path / "photos" / name) for name in results.images))
    record = MHE(network).explain(x, n_samples=48, seed=3)
    black = torch.tensor([-0.485 / 0.229, -0.456 / 0.224, -0.406 / 0.225]).view(1, 3, 1, 1)
    for method, maps in zip(
        METHODS,
        (record.attribution, CoIBA(network).attribute(x, n_updates=2, seed=3)),
        strict=False,
    ):
        curve = m.insertion_curve(network, x, maps, steps=4)
        expected = [
            m.pnn(network, x, maps),
            m.deletion(network, x, maps, steps=4),
            curve.area,
            m.dis(network, x, maps),
            m.area(maps),
            m.road(network, x, maps, levels=[0.5])[:, 0],
            m.deletion(network, x, maps, black),
        ]
        assert np.allclose([results.scores(method, name) for name in metrics], expected, atol=1e-3)
        assert np.allclose(results.parts(method, METRICS[2])[1], curve.confidences, atol=1e-3)
    diagnostics = results.diagnostics(METHODS[0])
    assert np.array_equal(diagnostics["queries"], record.n_queries)
    assert np.allclose(diagnostics["acceptance_rate"], record.acceptance_rate)
    assert np.allclose(results.confidences, record.confidence)
    assert_close(results.map(METHODS[0], results.images[1]), record.mask[1, 0], atol=1e-3, rtol=0)


@may_warn(ORDER_IGNORED, FIRST_SEEN)
def test_adding_methods_metrics_and_images_redoes_nothing(run):
    whole, model = run(METHODS, METRICS, out="whole"), wide(4)
    run(METHODS[0], METRICS[0], limit=2)
    first = run(METHODS, None, limit=4)
    seconds = first.diagnostics(METHODS[0])["seconds"]
    last = run(None, METRICS)
    assert last.images == whole.images != sorted(whole.images)
    assert np.array_equal(table(last), table(whole))
    assert np.array_equal(last.diagnostics(METHODS[0])["seconds"][:4], seconds)

    run("saliency", "area", model=model, out="counted")
    model.module.batches.clear()
    run("saliency", "area", model=model, out="counted")
    assert model.module.batches == [1]  # the probe that tells the model
    run("saliency", "average_drop", model=model, out="counted")
    assert model.module.batches == [1, 1, 6, 6]  # two probes; the images, clean and explained


def test_the_sample_follows_the_seed_and_survives_new_files(run, tmp_path):
    first = run(limit=5).images
    assert run(limit=5, seed=1, out="other").images != first
    photo(tmp_path / "photos/new.png")
    assert [name for name in run(out="more").images if name != "new.png"][:5] == first


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda: {"seed": 1}, "seed was 0"),
        (lambda: {"model": toy(mean=0)}, "mean was"),
        (lambda: {"model": toy(output="sigmoid")}, "scores was"),
        (
            lambda: {"model": load_model(TinyViT(depth=2), size=16, transform="imagenet")},
            "weights was",
        ),
        (lambda: {"dataset": "others"}, "is not in this one"),
    ],
)
def test_a_conflicting_configuration_is_refused(run, tmp_path, change, words):
    for number in range(6):
        photo(tmp_path / "others" / f"{number}.png", seed=number + 10)
    content = run().path.read_bytes()
    with pytest.raises(ValueError, match=words):
        run(**change())
    assert (tmp_path / "out/results.sqlite").read_bytes() == content


@may_warn(ORDER_IGNORED)
def test_statistics_are_part_of_the_configuration(run, tmp_path):
    CoIBA(toy().module).calibrate(images(4)).save_statistics(tmp_path / "own")
    given = run("coiba", statistics=tmp_path / "own", limit=2)
    assert not np.allclose(table(given), table(run("coiba", out="plain", limit=2)))
    with pytest.raises(ValueError, match="coiba had other statistics"):
        run("coiba")
    assert np.isfinite(table(run(None, "dis", limit=2))).all()  # the stored maps need none


@may_warn("The data set's classes are not the", FAILURES, NO_CLASS_NAMES)
def test_other_labels_boxes_and_weightless_models_are_not_mixed_in(run, tmp_path):
    photos(tmp_path / "pets", 4, list("abcd"))
    run(dataset="pets", target="true", limit=2, model=toy(class_names=list("abcd")))
    with pytest.raises(ValueError, match="stood for other classes"):
        run(dataset="pets", target="true", model=toy(class_names=list("dcba")))

    def service(scale):
        return load_model(
            Wrapped(torch.nn.Flatten(), lambda z: scale * z[:, :3]), size=16, transform="imagenet"
        )

    run(model=service(1), out="remote")
    with pytest.raises(ValueError, match="gave other outputs"):
        run(model=service(2), out="remote")


def test_a_moved_data_set_resumes(run, tmp_path):
    before = run()
    shutil.move(tmp_path / "photos", tmp_path / "moved")
    assert np.array_equal(table(run(dataset="moved")), table(before))


def test_a_second_writer_is_refused(run, tmp_path):
    with (
        open_store(tmp_path / "out", "evaluation"),
        pytest.raises(ValueError, match="Another evaluation"),
    ):
        run()
    assert len(run().images) == 6


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"methods": "mhe:n_samples=0"}, "n_samples"),
        ({"methods": None}, "at least one method"),
        ({"metrics": "deletion:steps=0"}, "steps"),
        ({"metrics": "dis:sign=both"}, "sign"),
        ({"metrics": "deletion:stepz=3"}, "no option 'stepz'"),
        ({"metrics": "sanity_check"}, "no metric"),
        ({"metrics": "ehr"}, "needs boxes"),
        ({"workers": 2}, "--ray"),
        ({"dataset": "nowhere"}, "no folder"),
    ],
)
def test_a_wrong_option_stops_the_run_at_once_and_binds_nothing(run, wrong, words):
    with pytest.raises(ValueError, match=words):
        run(**wrong, seed=5)
    results = run()
    assert (results.methods, results.metrics) == (["random"], ["area"])


def test_options_that_have_results_are_not_tried_out_again(run):
    model, wishes = wide(4), ("integrated-gradients:n_steps=2", "deletion:steps=2")
    run(*wishes, model=model, limit=1)
    model.module.batches.clear()
    run(*wishes, model=model, limit=1)
    assert model.module.batches == [1]  # the probe that tells the model


@may_warn(FAILURES)
def test_failures_are_recorded_and_retried_on_request(run, tmp_path):
    write(tmp_path / "photos/broken.jpg", "not a photo")
    Image.new("RGB", (20, 20), "white").save(tmp_path / "photos/white.png")
    orders = write(tmp_path / "orders", "too bright")
    methods = [f"python:evaluated:Fussy:orders={orders}", "random"]
    with caught() as texts:
        results = run(methods)
    assert count(texts, "2 of 8 images have failures") == 1
    causes = {(f.image, f.method): f.message for f in results.failures}
    assert causes.keys() == {("broken.jpg", None), ("white.png", methods[0])}
    assert "not an image" in causes["broken.jpg", None]
    assert "too bright" in causes["white.png", methods[0]]
    assert np.isnan(table(results)).sum(0).tolist() == [[2], [1]]
    orders.unlink()
    photo(tmp_path / "photos/broken.jpg")
    assert run(methods).failures == results.failures
    again = run(methods, retry=True)
    assert not again.failures
    assert np.array_equal(table(again), table(run(methods, out="unbroken")))


@may_warn(NO_CLASS_NAMES)
def test_true_classes_and_boxes(run, tmp_path):
    model = wide(1000)
    results = run("random", "energy_pointing_game", kaggle(tmp_path / "in"), model, target="true")
    order = np.argsort(results.images)
    assert results.targets[order].tolist() == results.labels[order].tolist() == [1, 999]
    box = torch.tensor([[4 * 16 / 40, 2 * 16 / 30, 20 * 16 / 40, 12 * 16 / 30]])
    expected = m.energy_pointing_game(results.map("random", min(results.images))[None], [box])
    assert results.scores("random", "energy_pointing_game")[order[0]] == pytest.approx(expected)


@may_warn(NO_CLASS_NAMES)
def test_voc_has_a_row_per_class_unless_the_classes_are_not_the_models(run, tmp_path):
    folder = voc(tmp_path / "voc")
    own = run("random", "ehr", folder, wide(20), target="true")
    rows = {"2008_01.jpg#person": 14, "2008_01.jpg#dog": 11, "2008_02.jpg#cat": 7}
    assert dict(zip(own.images, own.targets, strict=True)) == rows
    absent = run("random", "ehr", folder, wide(20), out="predicted")
    assert np.array_equal(np.isnan(absent.scores("random", "ehr")), absent.labels != absent.targets)
    with pytest.raises(ValueError, match="true class cannot be explained"):
        run("random", "ehr", folder, target="true", out="other")
    with caught() as texts:
        other = run("random", "ehr", folder, out="other")
    assert count(texts, "not the model's, so the predicted class") == 1
    assert other.settings["target"] == "predicted"
    assert np.array_equal(other.targets, other.predictions)
    assert np.isfinite(table(other)).all()


@may_warn(NO_CLASS_NAMES)
@pytest.mark.parametrize("after", [lambda z: {"logits": z}, lambda z: z.softmax(1)])
def test_imagenet_a_masks_the_other_classes(run, tmp_path, after):
    path, model = photo(tmp_path / "imagenet-a" / STINGRAY / "a.jpg"), wide(1000, after)
    kept = [imagenet_classes()[wnid].position for wnid in subset_wnids("imagenet-a")]
    x, network = model.preprocess(read_image(path)), model.module.model
    options = {"dataset": "imagenet-a", "model": model, "target": "true"}
    masked = run(
        ["chefer-lrp", "saliency"] if isinstance(after(x), dict) else "saliency",
        "deletion",
        **options,
    )
    expected = m.deletion(
        lambda x: network(x)[:, kept], x, masked.map("saliency", masked.images[0])[None], target=0
    )
    assert masked.settings["masking"]
    assert not masked.failures
    assert masked.predictions[0] in kept
    assert masked.scores("saliency", "deletion")[0] == pytest.approx(float(expected), rel=1e-4)
    plain = run(out="plain", mask_classes=False, **options)
    assert plain.confidences[0] == pytest.approx(network(x).softmax(1)[0, 6].item(), rel=1e-4)


@may_warn(ORDER_IGNORED)
@pytest.mark.parametrize(
    ("method", "cells"),
    [
        ("mhe-e:preset=paper,n_samples=60,grid_size=(3,5)", (3, 5)),
        ("sobol:n_designs=4,grid_size=3", (3, 3)),
        ("coiba", (4, 4)),
        ("generic", (4, 4)),
        ("random", (8, 8)),
        ("saliency", (16, 16)),
    ],
)
@may_warn(FIRST_SEEN)
def test_a_map_is_stored_on_its_methods_own_grid(run, tmp_path, method, cells):
    results, model = run(method, limit=1), toy()
    with closing(sqlite3.connect(results.path)) as connection:
        assert connection.execute("SELECT height, width FROM maps").fetchall() == [cells]
    x = model.preprocess(read_image(tmp_path / "photos" / results.images[0]))
    with caught():
        whole = (
            MethodRunner(parse_variant(method), model).run(x, int(results.targets[0]), seed=0).map
        )
    stored = results.map(method, results.images[0])
    assert_close(min_max(stored[None]), min_max(whole[None]), atol=1e-5, rtol=0)


def test_packing_is_exact():
    values = images(1, (1, 96, 128))
    assert torch.equal(
        NativeMap(values[0, 0], "bilinear").pack().unpack().at_size((96, 128)), values
    )


def test_version_1_opens_whole():
    """Every later release must read this file."""
    results = read_results(FIXTURES / "results-v1.sqlite")
    assert results.images == ["cat.jpg", "broken.jpg", "coffee.jpg"]
    assert results.settings["model"] == "python:toys:TinyViT"
    assert [failure.image for failure in results.failures] == ["broken.jpg"]
    for method in results.methods:
        area = m.area(results.map(method, "cat.jpg")[None])
        assert results.scores(method, "area")[0] == pytest.approx(float(area))
    levels, curves = results.parts("coiba", "deletion:steps=4")
    assert levels == [0, 0.25, 0.5, 0.75, 1]
    assert curves[0, 0] == pytest.approx(results.confidences[0])
    assert results.diagnostics("mhe:n_samples=48")["queries"][0] <= 48


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ("PRAGMA user_version = 2", "Upgrade"),
        ("PRAGMA application_id = 7", "another program"),
        (None, "damaged"),
    ],
)
def test_newer_foreign_and_damaged_files_are_left_alone(run, damage, words):
    path = run().path
    if damage is None:
        path.write_bytes(b"x" * 5000)
    else:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(damage)
    content = path.read_bytes()
    for use in (run, lambda: read_results(path)):
        with pytest.raises(ValueError, match=words):
            use()
    assert path.read_bytes() == content
