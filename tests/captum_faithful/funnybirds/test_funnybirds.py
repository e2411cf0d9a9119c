"""The FunnyBirds protocols, on drawn birds and hand-built models whose scores are known."""

from dataclasses import asdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from captum.attr import InputXGradient
from layouts import VARIANTS, cell, funnybirds
from toys import may_warn
from warned import TRAINING_MODE

from captum_faithful import evaluate_funnybirds
from captum_faithful.cli import main
from captum_faithful.funnybirds.layout import (
    COLOURS,
    PART_SUBSETS,
    PARTS,
    contrasting_pair,
    importances,
    read_funnybirds,
    read_pixels,
    sufficient_sets,
)

WEIGHTS = torch.tensor([5.0, 4, 3, 2, 1])  # of the parts, in every logit


@pytest.fixture
def root(tmp_path):
    return funnybirds(tmp_path)


class Counting(torch.nn.Module):
    """A class's logit is the weight of the parts that it shares with the bird, and a bias."""

    def __init__(self, background=0.0):
        super().__init__()
        self.shared = (torch.tensor(VARIANTS) == 0) * WEIGHTS
        self.background = background

    def forward(self, x):
        present = torch.stack([x[(slice(None), 0, *cell(k))].mean((1, 2)) for k in range(7)], 1)
        logits = present[:, :5] @ self.shared.T + torch.tensor([0.5, 0.25, 0])
        return logits + self.background * present[:, 5:6]


def counting():
    return Counting()


def fixed(*sums):
    """An explainer that puts so much on each part and object, whatever the class."""
    values = torch.zeros(1, 12, 84)
    for k, total in enumerate(sums):
        values[(0, *cell(k))] = total / 16
    return SimpleNamespace(attribute=lambda x, target: values)


def scores(root, explainer, model=None, **options):
    return asdict(evaluate_funnybirds(root, model or Counting(), explainer, **options))


@may_warn(TRAINING_MODE)
def test_an_exact_explainer_scores_one_but_as_published_loses_the_last_class(root):
    found = scores(root, InputXGradient(Counting()))
    assert found == pytest.approx(dict.fromkeys(found, 1) | {"threshold": 0.01})
    published = scores(root, InputXGradient(Counting()), published=True)
    assert published == pytest.approx(found | {"csdc": 0, "completeness": 5 / 6, "mx": 17 / 18})


@may_warn(TRAINING_MODE)
def test_a_map_on_the_background_and_in_the_wrong_order(root):
    # Of a total of 100, only the wing, with 10, and the first object, with 90, pass any threshold.
    found = scores(root, fixed(-0.3, -0.2, 0.1, 0.4, 10, 90))
    # With the wing alone, the second class wins; without it, the true one still does. The best
    # minimal set, beak and wing, is half covered. One of the two ignored objects is important.
    expected = {"csdc": 0.5, "pc": 0, "dc": 0, "d": 0.5, "sd": 0, "ts": 0, "threshold": 0.01}
    assert found == pytest.approx(found | expected | {"completeness": 1 / 3, "mx": 1 / 9})


@may_warn(TRAINING_MODE)
def test_the_threshold_is_the_smallest_that_is_best(root):
    found = scores(root, fixed(30, 25, 20, 15, 5, 5))
    assert found["threshold"] == pytest.approx(0.01 + 7 * 0.49 / 79)  # the first above 5%
    assert found["completeness"] == 1


@may_warn(TRAINING_MODE)
def test_a_model_that_needs_the_background(root):
    # Without the first object, the logit falls by 5 of 20; without the wing by 1, just 5%.
    found = scores(root, fixed(5, 4, 3, 2, 1, 5), Counting(background=5.0))
    assert (found["bi"], found["d"]) == (0.5, 1)


def test_scores_that_no_image_qualifies_for(root):
    with pytest.warns(UserWarning, match="No image qualifies for csdc and sd and ts"):
        found = scores(root, fixed(1), lambda x: torch.tensor([[9.0, 0, 1]]).expand(len(x), 3))
    assert (found["accuracy"], found["pc"], found["dc"], np.isnan(found["mx"])) == (0, 1, 0, True)


def test_left_and_right_are_widened_separately_and_keep_their_sign():
    part_map = np.zeros((9, 9, 3), np.uint8)
    part_map[4, 3], part_map[4, 5] = COLOURS["eye"]
    part_map[0, 0], part_map[8, 8] = (204, 204, 205), (255, 254, 0)  # the last is a blend
    assert importances(-np.ones((9, 9)), part_map, 2).tolist() == [0, -50, 0, 0, 0, 0, -9]


def test_wrong_models_and_missing_files(root):
    with pytest.raises(ValueError, match="has 2 classes"):
        scores(root, fixed(1), lambda x: Counting()(x)[:, :2])
    with pytest.raises(ValueError, match="defined on logits"):
        scores(root, fixed(1), lambda x: Counting()(x).softmax(1))
    (root / "test_interventions/2/000000/body_.png").unlink()
    with pytest.raises(ValueError, match=r"body_\.png is missing"):
        scores(root, fixed(1))


def test_the_command(root, capsys):
    model = [
        "--model",
        "python:test_funnybirds:counting",
        "--size",
        "12x84",
        "--mean",
        "0",
        "--std",
        "1",
    ]
    assert main(["funnybirds", str(root), *model, "--method", "integrated-gradients"]) == 0
    assert capsys.readouterr().out.split()[-13:] == [
        "integrated-gradients",
        *["1.000"] * 10,
        "0.010",
        "1",
    ]


def test_the_real_sample(data):
    classes, birds = read_funnybirds(data / "funnybirds")

    def spelt(sets):
        return {" ".join(sorted(parts)) for parts in sets}

    first = {"beak tail", "eye tail", "tail wing", "beak eye foot", "eye foot wing"}
    assert spelt(sufficient_sets(classes, 0)) == first
    assert spelt(sufficient_sets(classes, 49)) == {"beak tail", "foot tail", "beak foot wing"}
    assert contrasting_pair(classes, 0) == ((1, {"beak", "eye"}), (25, {"foot", "wing"}))

    # A model that knows every render by heart, and an explainer that knows the part maps.
    weights, logits, part_maps = dict(zip(PARTS, WEIGHTS, strict=True)), {}, {}
    for bird in birds:
        own, image = classes[bird.label], read_pixels(bird.image).tobytes()
        part_maps[image] = own, read_pixels(bird.part_map)
        files = [
            *zip(bird.without_parts, PART_SUBSETS, strict=True),
            *((f, ()) for f in bird.without_objects),
        ]
        for path, removed in files:
            row = [
                sum(weights[p] for p in PARTS if p not in removed and c[p] == own[p])
                for c in classes
            ]
            logits.setdefault(read_pixels(path).tobytes(), [float(value) for value in row])

    def key(x):
        return (x * 255).round().byte().permute(1, 2, 0).numpy().tobytes()

    def attribute(x, target):
        own, part_map = part_maps[key(x[0])]
        values = np.zeros((256, 256))
        for part in (part for part in PARTS if classes[target][part] == own[part]):
            on = sum((part_map == colour).all(-1) for colour in COLOURS[part])
            values += float(weights[part]) * on / max(on.sum(), 1)
        return torch.from_numpy(values)[None]

    def model(x):
        return torch.tensor([logits[key(image)] for image in x])

    found = evaluate_funnybirds(data / "funnybirds", model, SimpleNamespace(attribute=attribute))
    assert (found.n_images, found.accuracy, found.bi, found.ts) == (10, 1, 1, 1)
    assert min(found.csdc, found.pc, found.dc, found.sd) >= 0.8  # some parts are hidden
