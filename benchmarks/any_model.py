"""Measure the figures of the page "Any model", with real weights.

- detection: MHE, with gradients and without, against D-RISE, on DETR's objects.
- similarity: MHE and CoIBA on DINOv2, which compares a mosaic of two photos with each of them.
- onnx: MHE on ResNet-18, in PyTorch and through ONNX.

`evaluate` cannot make the first two, since each image has a task and targets of its own.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from captum_coiba import CoIBA
from captum_faithful import Detections, Similarity, load_model, read_image, sample_photo
from captum_faithful.images import images_in
from captum_metrics import pointing_game, relevance_gain
from captum_mhe import MHE
from captum_mhe.baselines import RISE

from .comparison import Row, Scores, print_paired, print_table
from .protocol import RESNET, cached_json, imagenet_samples, is_selected, load_inputs, make_parser

PARTS = ("detection", "similarity", "onnx")
DETECTION_SIZE = 224
DETECTION_THRESHOLD = 0.9  # A detection counts as an object from this score on.
N_OBJECTS = 10  # No further photo is taken once there are so many.
N_MOSAICS = 3
N_ONNX_IMAGES = 3


class Sampler(NamedTuple):
    """A sampler is a black-box explainer's class, with its options."""

    explainer_class: type
    options: Mapping[str, Any]


DETECTION_METHODS = {
    "MHE": Sampler(MHE, {}),
    "MHE without gradients": Sampler(MHE, {"gradients": False}),
    "RISE, 2000": Sampler(RISE, {"n_samples": 2000}),
}


class DetectedObject(NamedTuple):
    """An object is one column of the task that its image has been given."""

    name: str
    task: Detections
    image: Tensor
    column: int


class ChannelsFirst(nn.Module):
    """This layer turns (B, H, W, C) into (B, C, H, W)."""

    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2)


def main() -> None:
    parser = make_parser(__doc__, "data")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--bfloat16", action="store_true", help="run the detector under autocast")
    arguments = parser.parse_args()
    if "detection" in arguments.parts:
        compare_on_detections(arguments)
    if "similarity" in arguments.parts:
        check_similarity(arguments.data)
    if "onnx" in arguments.parts:
        check_onnx(arguments.data, arguments.cache)


def compare_on_detections(arguments: argparse.Namespace) -> None:
    objects = list(detect_objects(arguments.data, arguments.bfloat16))
    rows: dict[str, Row] = {}
    for name, sampler in DETECTION_METHODS.items():
        if not is_selected(name, arguments):
            continue
        rows[name] = {}
        for detected in objects:
            file = arguments.cache / "detr" / name / f"{detected.name}.json"
            compute = partial(score_object, sampler, detected)
            rows[name][detected.name] = cached_json(file, compute, arguments.again)
    print_table(rows, ("gain", "peak in box", "box's area"))
    print_paired(rows, "MHE", "MHE without gradients", "gain")
    print_paired(rows, "MHE", "RISE, 2000", "gain")


def detect_objects(data: Path, in_bfloat16: bool) -> Iterator[DetectedObject]:
    """Yield the objects of the first VOC photos that hold three to five, until there are enough."""
    model = load_model("hf:facebook/detr-resnet-50", size=DETECTION_SIZE, device="cpu")
    autocast = torch.autocast("cpu", enabled=in_bfloat16)
    detector = autocast(model.module.forward)
    n_yielded = 0
    for path in images_in(data / "voc2012"):
        image = model.preprocess(read_image(path, upright=False))
        candidates = Detections(detector, image, threshold=0, no_object=True)
        n_objects = int((candidates.scores >= DETECTION_THRESHOLD).sum())
        if 3 <= n_objects <= 5:
            task = Detections(detector, image, DETECTION_THRESHOLD, no_object=True)
            for column in range(len(task.boxes)):
                yield DetectedObject(f"{path.stem}-{column}", task, image, column)
            n_yielded += n_objects
        if n_yielded >= N_OBJECTS:
            return


def score_object(sampler: Sampler, detected: DetectedObject) -> Scores:
    _, task, image, column = detected
    explainer = sampler.explainer_class(task)
    heat = explainer.attribute(image, target=column, seed=0, **sampler.options)
    box = task.boxes[column]
    width, height = box[2:] - box[:2]
    return {
        "gain": float(relevance_gain(task, image, heat, target=column, steps=8)),
        "peak in box": float(pointing_game(heat, [box[None]], tolerance=0)),
        "box's area": float(width * height / DETECTION_SIZE**2),
    }


def check_similarity(data: Path) -> None:
    """Print the share of each map that lies in the half of the mosaic which it should find."""
    # Only with `similar_to` is the network loaded as an encoder. That reference is not used.
    placeholder = read_image(sample_photo())
    model = load_model("hf:facebook/dinov2-small", similar_to=[placeholder], size=112, device="cpu")
    encoder = model.module.model
    samples = imagenet_samples(data, "report")[: 2 * N_MOSAICS]
    shares: dict[str, list[float]] = defaultdict(list)
    for pair in load_inputs(model, *samples).split(2):
        # The references are mirrored, so that no patch simply matches itself.
        task = Similarity(encoder, pair.flip(3))
        mosaic = torch.cat(pair.split(1), dim=3)
        coiba = CoIBA(task)
        for side in (0, 1):
            explanation = MHE(task).explain(mosaic, target=side, seed=0)
            maps = {
                "MHE": explanation.attribution,
                "MHE's positive effects": explanation.signed.relu(),
                "CoIBA": coiba.attribute(mosaic, target=side, seed=0),
            }
            for name, heat in maps.items():
                halves = heat.chunk(2, dim=3)
                shares[name].append(float(halves[side].sum() / heat.sum()))
    for name, values in shares.items():
        figures = " ".join(f"{share:.2f}" for share in values)
        print(f"{name}, share in the reference's half: {figures}")


def check_onnx(data: Path, cache: Path) -> None:
    """Export ResNet-18 with channels last and a fixed batch of one, and compare MHE's maps."""
    model = load_model(RESNET, device="cpu")
    cache.mkdir(parents=True, exist_ok=True)
    file = cache / "resnet18.onnx"
    channels_last = nn.Sequential(ChannelsFirst(), model.module).eval()
    torch.onnx.export(channels_last, (torch.zeros(1, 224, 224, 3),), file, dynamo=False)
    exported = load_model(f"onnx:{file}", transform="imagenet", device="cpu")
    for sample in imagenet_samples(data, "report")[:N_ONNX_IMAGES]:
        image = load_inputs(model, sample)
        # An ONNX file has no gradients, so the original must do without them too.
        pytorch_map = MHE(model.module).attribute(image, gradients=False, seed=0)
        onnx_map = MHE(exported.module).attribute(image, seed=0)
        correlation = torch.stack([pytorch_map.flatten(), onnx_map.flatten()]).corrcoef()[0, 1]
        print(f"ONNX against PyTorch, correlation: {correlation:.3f}")


if __name__ == "__main__":
    main()
