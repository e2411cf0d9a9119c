"""Does a planted square appear in its own place, in every family of image classifiers?

The weights are random. At the default layer of CoIBA, and at that of a CAM, the change that the
square causes is drawn as a map would be. It is right if its peak's cell touches the square.
"""

import json
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor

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
DEFAULTS = {"CoIBA": Placement(), "CAM": Placement(first_block=-1)}


def plant(size: int) -> Tensor:
    """A faint background, without and with a square of colour and texture."""
    images = 0.1 * torch.randn(1, 3, size, size).repeat(2, 1, 1, 1)
    rows, columns = (slice(int(low * size), int(high * size)) for low, high in (ROWS, COLUMNS))
    square = images[1, :, rows, columns]
    square += torch.tensor([1.0, -1.0, 0.5]).view(3, 1, 1) + 0.5 * torch.randn_like(square)
    return images


def verdict(cells: Tensor) -> str:
    peak = divmod(int(cells.argmax()), cells.shape[1])
    spans = zip(peak, cells.shape, (ROWS, COLUMNS), strict=True)
    touches = all(i / n <= high and (i + 1) / n >= low for i, n, (low, high) in spans)
    return f"{'right' if touches else 'wrong'}: the peak is at {peak} of {tuple(cells.shape)}"


@torch.no_grad()
def examine(family: Family) -> dict[str, str]:
    with seeded_globally(0):
        model, size = family.build()
        images = plant(size)
        wake(model, torch.cat([images[1:], torch.randn_like(images[1:])]))
    anatomy, verdicts = Anatomy(model, named_modules([model]), images.shape[1:], TokenHints()), {}
    for name, placement in DEFAULTS.items():
        try:
            site = anatomy.sites(*placement.choose(anatomy))[0]
        except ValueError as error:
            verdicts[name] = f"refused: {error}"
            continue
        without, with_square = (outputs_of(model, [site.module], x[None], 0)[0] for x in images)
        change = site.to_image(with_square - without)[0].norm(dim=0)
        verdicts[name] = f"{verdict(change)}, in {site.name}"
    return verdicts


def stored(folder: Path, family: Family, again: bool) -> dict[str, str]:
    file = folder / f"{family.name}.json"
    if again or not file.exists():
        write_atomically(file, json.dumps(examine(family)).encode())
    return json.loads(file.read_text())


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    counts: Counter[tuple[str, str, str]] = Counter()
    for family in families():
        if not arguments.rows or family.name in arguments.rows:
            for method, said in stored(arguments.cache / "sweep", family, arguments.again).items():
                counts[family.name.partition("/")[0], method, said.partition(":")[0]] += 1
                if not said.startswith("right"):
                    print(f"{family.name}, {method}: {said}", flush=True)
    print("\n| Library | Layer of | Right | Refused | Wrong |\n|---|---|---|---|---|")
    for row in sorted({key[:2] for key in counts}):
        cells = [str(counts[(*row, end)]) for end in ("right", "refused", "wrong")]
        print(f"| {' | '.join([*row, *cells])} |")


if __name__ == "__main__":
    main()
