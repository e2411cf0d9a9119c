"""Does a planted square appear in its own place, in every family of image classifiers?

The weights are random, and the score is the direction in which the square moves the logits. A map
is right if its peak's cell touches the square.
"""

import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from captum_coiba import CoIBA
from captum_common.files import write_atomically
from captum_common.outputs import unwrap
from captum_common.seeding import seeded_globally
from captum_faithful.cam import HiResCAM

from .families import Family, families, wake
from .harness import make_parser

ROWS, COLUMNS = (0.1, 0.35), (0.55, 0.8)  # no flip or transposition leaves it in place
METHODS: dict[str, Callable[[nn.Module, Tensor], CoIBA | HiResCAM]] = {
    "CoIBA": lambda model, backgrounds: CoIBA(model).calibrate(backgrounds),
    "HiResCAM": lambda model, _: HiResCAM(model),
}


class SeesTheSquare(nn.Module):
    """One logit: 4 with the square, and -4 without."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, with_square: Tensor, without: Tensor) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.origin = unwrap(model(without))[0]
        change = unwrap(model(with_square))[0] - self.origin
        self.direction = change / change.square().sum()

    def forward(self, images: Tensor) -> Tensor:
        return 8 * (unwrap(self.model(images)) - self.origin) @ self.direction[:, None] - 4


def plant(size: int) -> tuple[Tensor, Tensor]:
    """Faint backgrounds, and the first of them with a square of colour and texture."""
    backgrounds = 0.1 * torch.randn(6, 3, size, size)
    image = backgrounds[:1].clone()
    rows, columns = (slice(int(low * size), int(high * size)) for low, high in (ROWS, COLUMNS))
    square = image[..., rows, columns]
    square += torch.tensor([1.0, -1.0, 0.5]).view(3, 1, 1) + 0.5 * torch.randn_like(square)
    return backgrounds, image


def verdict(cells: Tensor) -> str:
    if cells.max() <= cells.min():
        return "refused: the map is empty, with a warning that there is no signal"
    peak = divmod(int(cells.argmax()), cells.shape[1])
    spans = zip(peak, cells.shape, (ROWS, COLUMNS), strict=True)
    touches = all(i / n <= high and (i + 1) / n >= low for i, n, (low, high) in spans)
    return "right" if touches else f"wrong: the peak is at {peak} of {tuple(cells.shape)}"


def examine(family: Family) -> dict[str, str]:
    with seeded_globally(0):
        network, size = family.build()
        backgrounds, image = plant(size)
        wake(network, torch.cat([image, backgrounds[:1]]))
        model, verdicts = SeesTheSquare(network, image, backgrounds[:1]), {}
        for name, make in METHODS.items():
            try:
                maps = make(model, backgrounds).attribute(image, target=1, resolution="layer")
                verdicts[name] = verdict(maps[0, 0])
            except ValueError as error:
                verdicts[name] = f"refused: {error}"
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
                if said != "right":
                    print(f"{family.name}, {method}: {said}", flush=True)
    print("\n| Library | Method | Right | Refused | Wrong |\n|---|---|---|---|---|")
    for row in sorted({key[:2] for key in counts}):
        cells = [str(counts[(*row, end)]) for end in ("right", "refused", "wrong")]
        print(f"| {' | '.join([*row, *cells])} |")


if __name__ == "__main__":
    main()
