"""Does a planted square appear in its own place, in every family of image classifiers?

The weights are random. At the default layer of CoIBA, and at that of a CAM, each token's answer to
the square is drawn as a map would be. It is right if the square is found there, to within half
its side or a cell and a half. (Padded, strided convolutions shift a grid by half a cell.)
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

from captum_common.files import write_atomically
from captum_common.layers.anatomy import Anatomy
from captum_common.layers.placement import Placement
from captum_common.layers.responses import outputs_of
from captum_common.layers.tokens import TokenHints
from captum_common.layers.tracing import named_modules
from captum_common.seeding import seeded_globally

from .families import Family, families, wake
from .harness import make_parser

ROWS, COLUMNS = (0.1, 0.35), (0.55, 0.8)  # no flip or transposition leaves it in place
_FINE = 80
Found = str | dict[str, Any]  # why the model is refused, or its answers
DEFAULTS = {"CoIBA": Placement(), "CAM": Placement(first_block=-1)}


def plant(size: int) -> Tensor:
    """A background, without and with a square of other texture. That is faint, or a deep random
    network would answer with all its tokens alike."""
    images = torch.randn(1, 3, size, size).repeat(2, 1, 1, 1)
    rows, columns = (slice(int(low * size), int(high * size)) for low, high in (ROWS, COLUMNS))
    square = images[1, :, rows, columns]
    square += 0.02 * torch.randn_like(square)
    return images


def verdict(found: Found) -> str:
    """Averaged over the square's size, since in a random network single tokens may shout."""
    if isinstance(found, str):
        return f"refused: {found}"
    cells = torch.tensor(found["answers"])
    fine = interpolate(cells[None, None], (_FINE, _FINE), mode="nearest-exact")
    windows = avg_pool2d(fine, _FINE // 4, stride=1)[0, 0]
    place = [corner / _FINE for corner in divmod(int(windows.argmax()), len(windows))]
    spans = zip(place, cells.shape, (ROWS, COLUMNS), strict=True)
    if all(abs(own - low) <= max(1.5 / n, (high - low) / 2) for own, n, (low, high) in spans):
        return "right"
    return f"wrong: {found['layer']} of {tuple(cells.shape)} has it at {place}"


@torch.no_grad()
def examine(family: Family) -> dict[str, Found]:
    with seeded_globally(0):
        model, size = family.build()
        images = plant(size)
        wake(model, torch.randn_like(images))
    anatomy, found = Anatomy(model, named_modules([model]), images.shape[1:], TokenHints()), {}
    for name, placement in DEFAULTS.items():
        try:
            site = anatomy.sites(*placement.choose(anatomy))[0]
        except ValueError as error:
            found[name] = str(error)
            continue
        without, with_square = (outputs_of(model, [site.module], x[None], 0)[0] for x in images)
        answers = site.to_image(with_square - without)[0].norm(dim=0)
        found[name] = {"layer": site.name, "answers": answers.tolist()}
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
    print("\n| Library | Layer of | Right | Refused | Wrong |\n|---|---|---|---|---|")
    for row in sorted({key[:2] for key in counts}):
        cells = [str(counts[(*row, end)]) for end in ("right", "refused", "wrong")]
        print(f"| {' | '.join([*row, *cells])} |")


if __name__ == "__main__":
    main()
