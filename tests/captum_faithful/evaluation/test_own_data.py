"""A user's own labels, folders and code give their own loop's results, or a refusal."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from captum.attr import Saliency
from layouts import FIRST, SECOND, photo, photos
from PIL import Image
from torch.nn.functional import one_hot
from torch.testing import assert_close
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import adjust_sharpness, to_tensor
from toys import may_warn
from warned import FAILURES, FIRST_SEEN

from captum_faithful import (
    evaluate,
    inspect_model,
    load_model,
    read_dataset,
    read_image,
    register_metric,
)
from captum_faithful.evaluation.metric_table import METRICS
from captum_faithful.reporting.tables import accuracy_sentence
from captum_mhe.presets import MHE_PRESETS

pytestmark = may_warn(FIRST_SEEN)
PLAIN = {"size": 8, "mean": 0, "std": 1}
NAMES = ["light", "dark"]  # which is not the folders' sorted order
LABELS = torch.tensor([1, 1, 0, 0])
X = (0.8 - 0.6 * LABELS).view(4, 1, 1, 1).expand(4, 3, 8, 8)


def brightness(x):
    """Return logits that are right about every image here."""
    return 9 * (x.mean((1, 2, 3)) - 0.5)[:, None] * torch.tensor([1, -1])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, (x, label) in enumerate(zip(X, LABELS, strict=True)):
        Path("data", NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), int(255 * x.mean())).save(f"data/{NAMES[label]}/{number}.png")
    return Path("data")


def run(data, methods="centre", metrics="area", model=None, **options):
    model = model or load_model(brightness, **PLAIN, class_names=NAMES)
    return evaluate(data, model, methods, metrics, **{"out": "out", **options})


def accuracy(results):
    return (results.predictions == results.labels).mean()


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def as_hugging_face(whole):
    rows = Rows([{"image": image, "label": label} for image, label in whole])
    rows.features = {"label": SimpleNamespace(names=whole.classes)}
    return rows


@pytest.mark.parametrize(
    "wrap",
    [
        lambda whole: Subset(Subset(whole, range(4)), [3, 0]),
        lambda whole: ConcatDataset([whole, Subset(whole, [1])]),
        lambda whole: ImageFolder(whole.root, target_transform=float),
        as_hugging_face,
        lambda whole: Rows([{"image": image, "target": 1 - label} for image, label in whole]),
    ],
)
def test_classes_are_matched_by_name_through_wrappers(folder, wrap):
    assert accuracy(run(wrap(ImageFolder(folder)))) == 1


def test_wrappers_that_may_renumber_are_refused_until_they_say(folder):
    with pytest.raises(ValueError, match="target_transform"):
        run(ImageFolder(folder, target_transform=lambda label: 1 - label))
    wrapper = Rows(Subset(ImageFolder(folder), range(4)))
    with pytest.raises(ValueError, match=r"dataset\.classes = "):
        run(wrapper)
    wrapper.classes = ["dark", "light"]
    assert accuracy(run(wrapper)) == 1


@pytest.mark.parametrize(
    "labels",
    [LABELS.float()[:, None], LABELS.bool(), one_hot(LABELS).float(), [NAMES[n] for n in LABELS]],
)
def test_labels_of_any_form_are_read(folder, labels):
    assert accuracy(run(Rows([*zip(X, labels, strict=True)]))) == 1


@pytest.mark.parametrize(
    "labels", [LABELS + 1, LABELS.flip(0) + 1, 2 * LABELS - 1, 0.9 * one_hot(LABELS)]
)
def test_labels_from_one_and_soft_ones_are_refused_even_beyond_the_limit(folder, labels):
    with pytest.raises(ValueError, match="from 0"):
        run(TensorDataset(X, labels), limit=1)


@pytest.mark.parametrize("read", [read_dataset, ImageFolder])
def test_the_order_of_folders_is_measured_or_refused(folder, read):
    with pytest.raises(ValueError, match=r"class_names=\['dark', 'light'\]"):
        run(read(folder), model=load_model(brightness, **PLAIN))
    in_sorted_order = load_model(lambda x: brightness(x).flip(1), **PLAIN)
    assert accuracy(run(read(folder), model=in_sorted_order)) == 1


def test_a_mapping_of_ones_own_beats_the_sorted_classes(folder):
    class Mapped(ImageFolder):
        def find_classes(self, directory):
            return sorted(NAMES), {"light": 0, "dark": 1}

    assert accuracy(run(Mapped(folder))) == 1


def test_the_accuracy_is_told_with_the_number_of_its_images(folder):
    results = run(TensorDataset(X, torch.tensor([1, 0, 0, -1])))
    assert accuracy_sentence(results) == "The model is right on 2 of 3 labelled images."


def test_references_are_no_classes(folder):
    model = load_model(brightness, **PLAIN, similar_to=[read_image("data/dark/0.png")])
    results = run(TensorDataset(X, LABELS), model=model)
    assert (results.labels.tolist(), results.failures) == ([-1] * 4, [])


def test_class_folders_win_over_imagenets_file_names(tmp_path):
    photo(tmp_path / f"bird/{FIRST}.JPEG")
    photo(tmp_path / f"dog/{SECOND}.JPEG")
    labels = [sample.annotation().labels for sample in read_dataset(tmp_path).samples]
    assert labels == [("bird",), ("dog",)]


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        (["train/images", "valid/images"], "YOLO"),
        (["images", "masks"], "YOLO"),
        (["train2017", "val2017"], "COCO"),
        (["pets/cat", "pets/dog"], "name that folder"),
    ],
)
def test_folders_that_are_no_classes_are_refused(tmp_path, folders, words):
    with pytest.raises(ValueError, match=words):
        read_dataset(photos(tmp_path, 2, folders))


def test_the_range_of_deep_files_is_the_users_and_binds_the_results(folder):
    shutil.rmtree(folder)
    folder.mkdir()
    Image.fromarray(np.full((8, 8), 3000, np.uint16)).save(folder / "frame.png")
    assert run(read_dataset(folder, pixel_range=(0, 4095))).predictions == NAMES.index("light")
    with pytest.raises(ValueError, match="pixel_range was"):
        run(folder)


@may_warn(FAILURES)
def test_a_users_transform_gets_the_values_of_a_deep_file(folder):
    def transform(image):
        return torch.from_numpy(np.array(image.resize((8, 8)), np.float32))[None] / 4095

    shutil.rmtree(folder)
    folder.mkdir()
    Image.fromarray(np.full((8, 8), 2100, np.uint16)).save(folder / "frame.png")
    untold = run(folder, model=load_model(brightness, transform=transform))
    assert "pixel_range=" in untold.failures[0].message
    model = load_model(brightness, transform=transform, pixel_range=(0, 4095))
    expected = brightness(transform(Image.open(folder / "frame.png"))[None]).softmax(1).max()
    assert run(folder, model=model).confidences == pytest.approx(expected.item(), abs=1e-6)
    assert (model.mean, model.std) == ((0,), (1,))


def test_another_transform_is_another_configuration(folder):
    def model(sharpness):
        def transform(image):
            return to_tensor(adjust_sharpness(image.resize((8, 8)), sharpness))

        return load_model(brightness, transform=transform, class_names=NAMES)

    run(folder, model=model(1), limit=2)
    with pytest.raises(ValueError, match="other pixels"):
        run(folder, model=model(2))


def test_a_regressor_is_told_which_value_and_the_true_map_wins_though_it_lowers_it(folder):
    def values(x):
        return 50 - 30 * torch.stack([x[..., :3, :3], x[..., 5:, 5:]], 1).flatten(2).mean(2)

    model = load_model(values, **PLAIN, output="value")
    with pytest.raises(ValueError, match="Say which"):
        run(folder, model=model)
    results = run(folder, "saliency", ["relevance_gain", "average_drop"], model, target=1)
    assert results.targets.tolist() == [1] * 4
    for metric, sign in {"relevance_gain": 1, "average_drop": -1}.items():
        true, blind = (results.scores(one, metric).mean() for one in ("saliency", "random"))
        assert sign * true > sign * blind


def constant(value):
    return lambda model, inputs, attributions, target: torch.full((len(inputs),), value)


@pytest.mark.parametrize("mended", [constant(2.0), lambda _, x, *__, **___: [2.0] * len(x)])
def test_a_changed_metric_is_never_pooled(folder, mended, monkeypatch):
    monkeypatch.setitem(METRICS, "mine", None)
    register_metric("mine", constant(1.0), higher_is_better=True)
    run(folder, metrics="mine", limit=2)
    register_metric("mine", mended, higher_is_better=True)
    with pytest.raises(ValueError, match="--redo mine"):
        run(folder, metrics="mine")
    assert run(folder, metrics="mine", redo="mine").scores("centre", "mine").tolist() == [2] * 4


def test_nor_is_one_whose_settings_have_changed_even_with_nothing_left_to_do(folder, monkeypatch):
    def scaled(model, inputs, attributions, target):
        return [settings["scale"] for _ in inputs]

    settings = {"scale": 1.0}
    monkeypatch.setitem(METRICS, "mine", None)
    register_metric("mine", scaled, higher_is_better=True)
    run(folder, metrics="mine")
    settings["scale"] = 2.0
    with pytest.raises(ValueError, match="--redo mine"):
        run(folder, metrics="mine")


def test_a_changed_preset_is_never_pooled_though_the_version_is_the_same(folder, monkeypatch):
    model = load_model(lambda x: brightness(x[..., :3, :3]), **PLAIN, class_names=NAMES)
    run(folder, "mhe:n_samples=48", model=model, limit=2)
    monkeypatch.setitem(MHE_PRESETS, "fast", replace(MHE_PRESETS["fast"], grid_size=3))
    with pytest.raises(ValueError, match="gives other results"):
        run(folder, "mhe:n_samples=48", model=model)


def test_a_method_that_only_counts_its_calls_has_not_changed(folder):
    class Counting(Saliency):
        calls = 0

        def attribute(self, inputs, target):
            Counting.calls += 1
            return super().attribute(inputs, target) * inputs.cumsum(2)

    run(folder, {"counting": Counting}, limit=2)
    assert np.isfinite(run(folder, {"counting": Counting}).scores("counting", "area")).all()


def test_an_inspection_leaves_an_evaluation_alone(folder):
    run(folder, limit=2)
    before = Path("out/results.sqlite").read_bytes()
    with pytest.raises(ValueError, match="holds an evaluation"):
        inspect_model(folder, load_model(brightness, **PLAIN, class_names=NAMES), out="out")
    assert Path("out/results.sqlite").read_bytes() == before


def test_integrated_gradients_is_halved_until_it_fits(folder):
    def cramped(x):
        if len(x) > 6:
            raise torch.OutOfMemoryError("MPS backend out of memory")
        return brightness(x * torch.linspace(0.5, 1.5, 8))

    model = load_model(cramped, **PLAIN, class_names=NAMES)
    results = run(folder, "integrated-gradients", "deletion:steps=2", model, limit=1)
    x = model.preprocess(read_image(folder / results.images[0]))
    total = results.map("integrated-gradients", results.images[0]).sum()
    assert_close(total, (cramped(x) - cramped(0 * x))[0, results.targets[0]])


@pytest.mark.parametrize("out", ["a?mode=ro", "100%41#b"])
def test_the_results_file_is_opened_by_its_path_and_not_by_an_address(folder, out):
    assert run(folder, out=out).path.parent.name == out
