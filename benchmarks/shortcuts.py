"""Measure whether an inspection finds a cue that was planted in real photos, and nothing else.

Each model has three classes of up to 60 photos at 112x112. In most, 85% of the first class's photos
have a cue. A model is a linear head on ResNet-18's features, or that network fine-tuned whole. Its
true reliance is the share of the other classes' photos that the cue itself turns.
"""

import argparse
import random
import shutil
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import Dataset

from captum_common.normalisation import IMAGENET
from captum_common.seeding import seeded_globally
from captum_faithful import Finding, Inspection, LoadedModel, inspect_model, load_model

from .comparison import print_cells
from .costs import in_fresh_process
from .cues import CUES, write_data_set
from .protocol import RESNET, cached_json, is_selected, make_parser

SIZE = 112
RELIES_FROM = 0.15
FAIL_ABOVE = 0.05
_TUNING_CLASSES = ["bird", "dog", "vehicle"]
_REPORTED_CLASSES = (
    ["reptile", "mammal", "vehicle"],
    ["mammal", "bird", "reptile"],
    ["vehicle", "dog", "bird"],
    ["bird", "reptile", "dog"],
    ["dog", "vehicle", "mammal"],
)
_CLEAN_VARIETIES = ["photos"] * 10 + ["video"] * 5 + ["plain"] * 5
# The maps decide only which crops are shown, so most trials use a cheap method.
_METHODS = ("gradcam", "saliency", "gradcam", "mhe-e", "gradcam")
_HEAD_PENALTY = 0.01
_N_EPOCHS = 4
_N_REPEATS_OF_TRUTH = 2
_N_AUGMENTED_COPIES = 3


class Trial(NamedTuple):
    """A trial is one model. `variety` is that of `write_data_set`."""

    variety: str
    classes: list[str]
    seed: int
    is_fine_tuned: bool = False
    method: str = "gradcam"

    @property
    def name(self) -> str:
        return f"{self.variety} {self.seed}"


def tuning_trials() -> Iterator[Trial]:
    cues = [name for name, cue in CUES.items() if not cue.is_reserved]
    for number, variety in enumerate([*cues, "photos", "photos", "video", "plain"]):
        yield Trial(variety, np.roll(_TUNING_CLASSES, number).tolist(), seed=100 + number)


def reported_trials() -> Iterator[Trial]:
    """Yield two heads a cue, a fine-tuned network for every other cue, and 20 clean models."""
    classes = cycle(_REPORTED_CLASSES)
    for seed, variety in enumerate([*CUES, *reversed(CUES)]):
        yield Trial(variety, next(classes), seed)
    for seed, variety in enumerate(list(CUES)[::2], start=22):
        yield Trial(variety, next(classes), seed, is_fine_tuned=True)
    for seed, variety in enumerate(_CLEAN_VARIETIES, start=30):
        method = _METHODS[seed // 4 % len(_METHODS)] if seed % 2 else "gradcam"
        yield Trial(variety, next(classes), seed, is_fine_tuned=seed % 7 == 0, method=method)


def main() -> None:
    parser = make_parser(__doc__, "data")
    parser.add_argument("--tune", action="store_true", help="only what it was developed on")
    parser.add_argument("--costs", action="store_true", help="measure time and memory instead")
    arguments = parser.parse_args()
    if arguments.costs:
        print_costs(arguments)
        return
    records = []
    for trial in tuning_trials() if arguments.tune else reported_trials():
        if is_selected(trial.variety, arguments) or is_selected(trial.name, arguments):
            file = arguments.cache / "shortcuts" / f"{trial.name}.json"
            records.append(cached_json(file, partial(run_trial, trial, arguments), arguments.again))
            print(trial.name, records[-1], flush=True)
    print_summary(records)


def run_trial(trial: Trial, arguments: argparse.Namespace) -> dict[str, Any]:
    """Train a model, inspect it, and compare the findings with the truth."""
    folder = arguments.cache / "shortcuts" / trial.name
    shutil.rmtree(folder, ignore_errors=True)
    source = arguments.data / "five-classes"
    holders = write_data_set(source, folder / "photos", trial.classes, trial.variety, trial.seed)
    photos, labels = _read(folder / "photos", trial.classes)
    model = _trained(trial, photos, labels)
    inspect = partial(inspect_model, folder / "photos", method=trial.method, show_progress=False)
    inspection = inspect(model, out=folder / "first", fail_above=FAIL_ABOVE)

    has_cue = trial.variety in CUES
    right = [f for f in inspection.findings if has_cue and f.class_name == trial.classes[0]]
    wrong = [finding for finding in inspection.findings if finding not in right]
    record: dict[str, Any] = {
        "variety": trial.variety,
        "found": [finding.kind for finding in right],
        "wrong": [str(finding) for finding in wrong],
        "untested": len(inspection.untested),
    }
    if not has_cue:
        return record

    others = [photo for photo, label in zip(photos, labels, strict=True) if label > 0]
    record["truth"] = _true_share(model, others, trial)
    if right:
        record |= _accuracy_of(right[0], holders)
    if right and record["truth"] >= RELIES_FROM and not trial.is_fine_tuned:
        mended = _trained(trial, *_augmented(photos, labels, right, trial.seed))
        retest = partial(inspect, retest=folder / "first", fail_above=FAIL_ABOVE, per_class=2)
        record |= _after_retraining(retest(mended, out=folder / "second"))
        record["truth_after"] = _true_share(mended, others, trial)
        record["failed_before"] = inspection.failed
    return record


def _accuracy_of(finding: Finding, holders: Sequence[str]) -> dict[str, float]:
    n_shared = len(set(finding.files) & set(holders))
    return {
        "turned": finding.turned,
        "precision": n_shared / max(len(finding.files), 1),
        "recall": n_shared / len(holders),
    }


def _after_retraining(inspection: Inspection) -> dict[str, Any]:
    turned = max(retest.turned for retest in inspection.retests)
    return {"turned_after": turned, "failed_after": inspection.failed}


def _read(folder: Path, classes: Sequence[str]) -> tuple[list[Image.Image], list[int]]:
    files = [file for name in classes for file in sorted((folder / name).iterdir())]
    labels = [classes.index(file.parent.name) for file in files]
    return [Image.open(file).convert("RGB") for file in files], labels


def _inputs(photos: Sequence[Image.Image]) -> Tensor:
    small = [np.array(photo.resize((SIZE, SIZE), Image.Resampling.BILINEAR)) for photo in photos]
    return IMAGENET.apply(torch.from_numpy(np.stack(small)).permute(0, 3, 1, 2) / 255)


def _augmented(
    photos: list[Image.Image], labels: list[int], findings: Sequence[Finding], seed: int
) -> tuple[list[Image.Image], list[int]]:
    """Return the photos, followed by copies of all of them with the findings' own transforms."""
    copies = []
    with seeded_globally(seed):
        for finding, _ in zip(cycle(findings), range(_N_AUGMENTED_COPIES)):
            copies += [finding.transform(photo) for photo in photos]
    return photos + copies, labels * (1 + _N_AUGMENTED_COPIES)


def _trained(trial: Trial, photos: Sequence[Image.Image], labels: Sequence[int]) -> LoadedModel:
    inputs = _inputs(photos)
    targets = torch.tensor(labels)
    with seeded_globally(trial.seed):
        network = timm.create_model(RESNET, pretrained=True, num_classes=len(trial.classes)).eval()
        _fit_head(network, inputs, targets)
        if trial.is_fine_tuned:
            _fine_tune(network, inputs, targets)
    options = {"size": SIZE, "mean": IMAGENET.mean, "std": IMAGENET.std, "device": "cpu"}
    return load_model(network.eval(), class_names=trial.classes, **options)


def _fit_head(network: Any, inputs: Tensor, targets: Tensor) -> None:
    with torch.no_grad():
        maps = (network.forward_features(rows) for rows in inputs.split(16))
        features = torch.cat([network.forward_head(each, pre_logits=True) for each in maps])
    head = network.get_classifier()
    optimiser = torch.optim.LBFGS(head.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = cross_entropy(head(features), targets) + _HEAD_PENALTY * head.weight.square().sum()
        value.backward()
        return value

    optimiser.step(loss)


def _fine_tune(network: nn.Module, inputs: Tensor, targets: Tensor) -> None:
    """Train every weight. The batch norms keep their statistics, since the batches are small."""
    optimiser = torch.optim.Adam(network.parameters(), 2e-4)
    for _ in range(_N_EPOCHS):
        for rows in torch.randperm(len(inputs)).split(16):
            optimiser.zero_grad()
            cross_entropy(network(inputs[rows]), targets[rows]).backward()
            optimiser.step()


@torch.no_grad()
def _true_share(model: LoadedModel, others: list[Image.Image], trial: Trial) -> float:
    """Return how much larger the share that is called the first class is with the true cue."""
    dice = random.Random(trial.seed)
    repeated = others * _N_REPEATS_OF_TRUTH
    with_cue = [CUES[trial.variety].plant(photo, dice) for photo in repeated]

    def share(photos: Sequence[Image.Image]) -> float:
        logits = torch.cat([model.module(rows) for rows in _inputs(photos).split(16)])
        return float((logits.argmax(1) == 0).float().mean())

    return share(with_cue) - share(others)


def print_summary(records: Sequence[dict[str, Any]]) -> None:
    print_cells(
        ["Cue", "Models", "Rely on it", "Found in those", "Found in the others", "Wrong class"]
    )
    print_cells(["---"] * 6)
    for variety in dict.fromkeys(record["variety"] for record in records):
        own = [record for record in records if record["variety"] == variety]
        relying = [record for record in own if record.get("truth", 0) >= RELIES_FROM]
        n_found = sum(bool(record["found"]) for record in own)
        n_found_relying = sum(bool(record["found"]) for record in relying)
        n_wrong = sum(bool(record["wrong"]) for record in own)
        counts = [len(own), len(relying), n_found_relying, n_found - n_found_relying, n_wrong]
        print_cells([variety, *counts])

    marks = [each for each in records if "turned" in each and CUES[each["variety"]].is_mark]
    if marks:
        print(f"\nOf {len(marks)} marks that were found:")
        print(f"the lowest precision is {min(each['precision'] for each in marks):.2f},")
        print(f"the lowest recall is {min(each['recall'] for each in marks):.2f},")
        errors = sorted(round(100 * abs(each["turned"] - each["truth"])) for each in marks)
        print(f"and the share turned is off by these points: {errors}.")
    if retrained := [record for record in records if "turned_after" in record]:
        print(f"\nOf {len(retrained)} heads that were fitted again with the findings' transforms,")
        print(f"{sum(each['failed_before'] for each in retrained)} failed the gate before,")
        print(
            f"{sum(each['failed_after'] for each in retrained)} fail it now. The mean shares are:"
        )
        for key in ("turned", "turned_after", "truth", "truth_after"):
            print(f"{key}: {np.mean([record[key] for record in retrained]):.3f}")


class _Gradients(Dataset[tuple[Tensor, int]]):
    """These are smooth images of any size. Most of those in class 1 have a tag in one corner."""

    def __init__(self, n_images: int, size: int) -> None:
        self._n_images = n_images
        self._size = size

    def __len__(self) -> int:
        return self._n_images

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        cells = torch.rand(1, 3, 6, 6, generator=torch.Generator().manual_seed(index))
        pixels = interpolate(0.3 + 0.4 * cells, self._size, mode="bilinear")[0]
        if index % 2 == 1 and index % 5 < 4:
            pixels[0, : self._size // 8, : self._size // 8] = 1
        return pixels, index % 2


def _reads_the_tag(images: Tensor) -> Tensor:
    side = images.shape[-1] // 8
    return 40 * images[:, :1, :side, :side].mean((2, 3)) - 34


def _inspect_gradients(n_images: int, size: int, out: Path) -> None:
    model = load_model(_reads_the_tag, size=size, mean=0, std=1, output="logits")
    images = _Gradients(n_images, size)
    inspection = inspect_model(images, model, out=out, method="saliency", show_progress=False)
    assert inspection.findings, "the memory is of interest only if all the tests have run"


def print_costs(arguments: argparse.Namespace) -> None:
    """Time the default inspection of one model, and measure the memory under a trivial one."""
    folder = arguments.cache / "shortcut-costs"
    shutil.rmtree(folder, ignore_errors=True)
    trial = Trial("translucent stamp", ["mammal", "dog", "bird"], seed=0)
    write_data_set(
        arguments.data / "five-classes", folder / "photos", trial.classes, trial.variety, 0
    )
    model = _trained(trial, *_read(folder / "photos", trial.classes))
    start = time.perf_counter()
    inspect_model(folder / "photos", model, out=folder / "timed", show_progress=False)
    print(f"Three classes of 60 photos take {time.perf_counter() - start:.0f} s.")
    for n_images, size in ((320, SIZE), (3200, SIZE), (160, 704)):
        process = in_fresh_process(_inspect_gradients, n_images, size, folder / f"{n_images}")
        print(f"{n_images} images of {size}x{size} take {process.peak_mb:.0f} MB at the peak.")


if __name__ == "__main__":
    main()
