"""Does a planted square appear in its own place, in every family of image classifiers?

The weights are random. At the default layer of CoIBA, and at that of a CAM, each token's answer to
a square is drawn as a map would be. It is right if each of two squares is found there, to within
an eighth of the image or a cell and a half. (Padded, strided convolutions shift a grid by half a
cell.) Where a token sees most of the image, the answer drifts to the nearest corner: it is "wide"
if each square is still found in its own quarter. CoIBA must also run to a finite map.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, interpolate

from captum_coiba import CoIBA
from captum_common.layers.placement import Anatomy, Placement, Site
from captum_common.layers.responses import outputs_of
from captum_common.layers.tokens import TokenHints
from captum_common.layers.tracing import named_modules
from captum_common.seeding import seeded_globally
from captum_common.storage import write_atomically

from .families import Family, families, wake
from .harness import make_parser

CORNERS = ((0.1, 0.55), (0.6, 0.05))  # no flip or transposition leaves both in place
SIDE = 0.25
_FINE = 80
Found = str | dict[str, Any]  # why the model is refused, or its answers


def plant(size: int) -> Tensor:
    """A background, and copies that differ from it in each square, and in all the rest. They differ
    faintly, or a deep random network would answer with all its tokens alike."""
    regions = torch.zeros(len(CORNERS) + 2, 1, size, size)
    for region, corner in zip(regions[1:, 0], CORNERS, strict=False):
        rows, columns = (slice(int(low * size), int((low + SIDE) * size)) for low in corner)
        region[rows, columns] = 1
    regions[-1] = 1 - regions.sum(0)
    return torch.randn(3, size, size) + 0.01 * torch.randn(3, size, size) * regions


def answers_at(site: Site, model: nn.Module, images: Tensor) -> Found:
    """Each square's share in a token's answer, since in a random network single tokens shout."""
    outputs = site.to_image(outputs_of(model, [site.module], images, 0)[0])
    energies = (outputs[1:] - outputs[0]).double().square().sum(1)
    return {"layer": site.name, "answers": (energies[:-1] / energies.sum(0)).nan_to_num().tolist()}


def verdict(found: Found) -> str:
    if isinstance(found, str):
        return f"refused: {found}"
    for cells, corner in zip(torch.tensor(found["answers"]), CORNERS, strict=True):
        fine = interpolate(cells[None, None], (_FINE, _FINE), mode="nearest-exact")
        windows = avg_pool2d(fine, int(SIDE * _FINE), stride=1)[0, 0]
        place = [index / _FINE for index in divmod(int(windows.argmax()), len(windows))]
        spans = zip(place, corner, cells.shape, strict=True)
        if any(abs(own - true) > max(1.5 / n, SIDE / 2) for own, true, n in spans):
            end = "wide" if _in_own_quarters(found["answers"]) else "wrong"
            return f"{end}: {found['layer']} of {tuple(cells.shape)} has {corner} at {place}"
    return "right"


def _in_own_quarters(answers: Any) -> bool:
    quarters = adaptive_avg_pool2d(torch.tensor(answers), 2).flatten(1).argmax(1)
    return quarters.tolist() == [2 * round(top) + round(left) for top, left in CORNERS]


def site_of_coiba(model: nn.Module, images: Tensor) -> Site:
    others = torch.randn_like(images[:2])
    coiba = CoIBA(model, output="logits").calibrate(others)
    if not coiba.attribute(others[:1], n_updates=1, seed=0).isfinite().all():
        raise ArithmeticError("The map is not finite.")
    return coiba._plans[images.shape[1:]].sites[0]


def site_of_a_cam(model: nn.Module, images: Tensor) -> Site:
    anatomy = Anatomy(model, named_modules([model]), images.shape[1:], TokenHints())
    return anatomy.sites(*Placement(first_block=-1).choose(anatomy))[0]


@torch.no_grad()
def examine(family: Family) -> dict[str, Found]:
    found: dict[str, Found] = {}
    with seeded_globally(0):
        model, size = family.build()
        images = plant(size)
        wake(model, torch.randn_like(images))
        for name, find in {"CoIBA": site_of_coiba, "CAM": site_of_a_cam}.items():
            try:
                found[name] = answers_at(find(model, images), model, images)
            except ValueError as error:
                found[name] = str(error)
    return found


def stored(folder: Path, family: Family, again: bool) -> dict[str, Found]:
    file = folder / f"{family.name}.json"
    if again or not file.exists():
        write_atomically(file, json.dumps(examine(family)).encode())
    return json.loads(file.read_text())


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    counts: Counter[tuple[str, str, str]] = Counter()
    for family in families():
        if not arguments.rows or family.name in arguments.rows:
            for method, found in stored(arguments.cache / "sweep", family, arguments.again).items():
                said = verdict(found)
                counts[family.name.partition("/")[0], method, said.partition(":")[0]] += 1
                if not said.startswith("right"):
                    print(f"{family.name}, {method}: {said}", flush=True)
    print("\n| Library | Layer of | Right | Wide | Refused | Wrong |\n|---|---|---|---|---|---|")
    for row in sorted({key[:2] for key in counts}):
        cells = [str(counts[(*row, end)]) for end in ("right", "wide", "refused", "wrong")]
        print(f"| {' | '.join([*row, *cells])} |")


if __name__ == "__main__":
    main()
