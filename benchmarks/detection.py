"""MHE at 512 queries against D-RISE at 2000, on DETR's objects in photos that hold several."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from captum_faithful import Detections, load_model
from captum_faithful.images import images_in
from captum_metrics import pointing_game, relevance_gain
from captum_mhe import MHE
from captum_mhe.baselines import RISE

from .harness import Scores, load, make_parser, print_paired, print_table, stored_row
from .query_cache import CachedModel

SIZE, N_OBJECTS, THRESHOLD = 224, 12, 0.9
METHODS = {"MHE, 512": (MHE, 512), "RISE, 2000": (RISE, 2000)}
Object = tuple[CachedModel, Tensor, int, Tensor]  # its task, image, column and box


def objects(data: Path, cache: Path, half: bool) -> Iterator[tuple[Path, Object]]:
    """Of the first photos with three to five, until there are enough."""
    model, count = load_model("hf:facebook/detr-resnet-50", size=SIZE, device="cpu"), 0
    detector = torch.autocast("cpu", enabled=half)(model.module.forward)
    for path in images_in(data / "voc2012"):
        found = Detections(detector, x := load(model, path), threshold=0, no_object=True)
        n_sure = int((found.scores >= THRESHOLD).sum())
        if 3 <= n_sure <= 5:
            found, count = Detections(detector, x, THRESHOLD, no_object=True), count + n_sure
            task = CachedModel(found, cache / "detr" / f"{path.stem}.sqlite")
            for column, box in enumerate(found.boxes):
                yield Path(f"{path.stem}-{column}"), (task, x, column, box)
        if count >= N_OBJECTS:
            return


def scores(method: str, known: dict[Path, Object], name: Path) -> Scores:
    (task, x, column, box), (kind, n_samples) = known[name], METHODS[method]
    explainer = kind(task, output=Detections.output_kind)
    heat = explainer.attribute(x, target=column, n_samples=n_samples, seed=0)
    gain = relevance_gain(task, x, heat, target=column, output=Detections.output_kind, steps=8)
    return {
        "gain": float(gain),
        "peak in box": float(pointing_game(heat, [box[None]], tolerance=0)),
        "box's area": float(torch.prod(box[2:] - box[:2]) / SIZE**2),
    }


def main() -> None:
    parser = make_parser(__doc__, "data")
    parser.add_argument("--bfloat16", action="store_true", help="run the detector under autocast")
    arguments = parser.parse_args()
    known = dict(objects(arguments.data, arguments.cache, arguments.bfloat16))
    rows = {
        method: stored_row(arguments, f"detr/{method}", [*known], partial(scores, method, known))
        for method in METHODS
    }
    print_table(rows, ("gain", "peak in box", "box's area"))
    print_paired(rows, *METHODS, "gain")


if __name__ == "__main__":
    main()
