"""Test whether a planted square appears in its own place, in every family of image classifiers.

The weights are random. A token's answer to a square is how much the square changes that token. At
the default layer of CoIBA, and at that of a CAM, the answers are laid out as a map would be.

The layout is "right" if each of two squares is found in it, to within an eighth of the image or a
cell and a half. (Padded, strided convolutions shift a grid by half a cell.) Where a token sees most
of the image, the answer drifts to the nearest corner. The layout is then "wide" if each square is
still found in its own quarter, and otherwise "wrong". CoIBA must also run to a finite map.

A deep random network may spread a faint change over all its tokens, and so show no clear trace of
the squares. A family that is not right at once is therefore trained for a few steps to tell a
square's colour, wherever it lies. It is then judged by its answers to squares of such colours.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, cross_entropy, interpolate

from captum_coiba import CoIBA
from captum_common.layers.anatomy import Anatomy
from captum_common.layers.hooks import tensors_in
from captum_common.layers.placement import Placement
from captum_common.layers.responses import outputs_of
from captum_common.layers.tokens import Site, TokenHints
from captum_common.layers.tracing import named_modules
from captum_common.seeding import seeded_globally

from .comparison import print_cells
from .families import Family, families, wake
from .protocol import cached_json, is_selected, make_parser

# These are the squares' top and left edges, and their side, as shares of the image. No flip or
# transposition leaves both squares in place.
CORNERS = ((0.1, 0.55), (0.6, 0.05))
SIDE = 0.25
GRADES = ("right", "wide", "refused", "wrong")
# A square differs only faintly, or a deep random network would answer with all its tokens alike.
_CONTRAST = 0.01
# These are the colours that a network is trained to tell, on a background of noise this strong.
_COLOURS = torch.tensor([[2.0, -2, -2], [-2, 2, -2], [-2, -2, 2], [2, 2, -2]])
_BACKGROUND_NOISE = 0.1
_N_TRAINING_STEPS = 8
_LEARNING_RATE = 1e-3
_SEARCH_SIZE = 80  # Every grid of answers is enlarged to this size, to search for a square in it.


class LayerAnswers(TypedDict):
    """A layer's answers are nested lists, (squares, h, w), so that they can be stored as JSON."""

    layer: str
    answers: list[list[list[float]]]


Examination = LayerAnswers | str  # A text says why the model was refused.


def main() -> None:
    arguments = make_parser(__doc__).parse_args()
    grade_counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for family in families():
        if not is_selected(family.name, arguments):
            continue
        library = family.name.partition("/")[0]
        file = arguments.cache / "sweep" / f"{family.name}.json"
        examinations = cached_json(file, partial(examine, family), arguments.again)
        if any(verdict(each).startswith(("wide", "wrong")) for each in examinations.values()):
            trained_file = arguments.cache / "sweep-trained" / f"{family.name}.json"
            examine_trained = partial(examine, family, trains=True)
            examinations = cached_json(trained_file, examine_trained, arguments.again)
            print(f"{family.name} was trained.", flush=True)
        for method, examination in examinations.items():
            text = verdict(examination)
            grade = text.partition(":")[0]
            grade_counts[library, method][grade] += 1
            if grade != "right":
                print(f"{family.name}, {method}: {text}", flush=True)
    print("\n| Library | Layer of | Right | Wide | Refused | Wrong |\n|---|---|---|---|---|---|")
    for (library, method), counts in sorted(grade_counts.items()):
        print_cells([library, method, *(counts[grade] for grade in GRADES)])


@torch.no_grad()
def examine(family: Family, trains: bool = False) -> dict[str, Examination]:
    """Return the answers at the default layer of "CoIBA", and at that of a "CAM"."""
    site_finders = {"CoIBA": _site_of_coiba, "CAM": _site_of_a_cam}
    examinations: dict[str, Examination] = {}
    with seeded_globally(0):
        model, size = family.build()
        images = _planted_images(size)
        wake(model, torch.randn_like(images))
        if trains:
            _train(model, size)
            images = _coloured_squares(size, [(0, 0), *CORNERS], torch.zeros(3, dtype=torch.long))
            images[0] = 0
            images += _BACKGROUND_NOISE * torch.randn(3, size, size)
        for method, find_site in site_finders.items():
            try:
                examinations[method] = _answers_at(find_site(model, images), model, images)
            except ValueError as error:
                examinations[method] = str(error)
    return examinations


def verdict(examination: Examination) -> str:
    """Return one of the `GRADES`. Unless that is "right", a colon and the reason follow it."""
    if isinstance(examination, str):
        return f"refused: {examination}"
    answers = torch.tensor(examination["answers"])
    for cells, corner in zip(answers, CORNERS, strict=True):
        place = _locate_square(cells)
        if not _is_near(place, corner, cells.shape):
            grade = "wide" if _peaks_in_right_quarters(answers) else "wrong"
            layer = examination["layer"]
            return f"{grade}: {layer} of {tuple(cells.shape)} has {corner} at {place}"
    return "right"


def _planted_images(size: int) -> Tensor:
    """Return a background of noise, a copy changed in each square, and one changed elsewhere."""
    squares = torch.stack([_square(size, corner) for corner in CORNERS])
    nowhere = torch.zeros(1, size, size)
    elsewhere = 1 - squares.sum(0, keepdim=True)
    changed_regions = torch.cat([nowhere, squares, elsewhere])[:, None]
    background = torch.randn(3, size, size)
    change = _CONTRAST * torch.randn(3, size, size)
    return background + change * changed_regions


def _coloured_squares(size: int, corners: Sequence[Sequence[float]], classes: Tensor) -> Tensor:
    """Return an image for each corner, which is zero but for a square of its class's colour."""
    squares = torch.stack([_square(size, corner) for corner in corners])
    return squares[:, None] * _COLOURS[classes][..., None, None]


def _square(size: int, corner: Sequence[float]) -> Tensor:
    top, left = corner
    square = torch.zeros(size, size)
    rows = slice(int(top * size), int((top + SIDE) * size))
    columns = slice(int(left * size), int((left + SIDE) * size))
    square[rows, columns] = 1
    return square


def _train(model: nn.Module, size: int) -> None:
    """Teach the model a square's colour. The labels say nothing of where the square lies."""
    classes = torch.arange(len(_COLOURS))

    def draw_batch() -> Tensor:
        corners = (1 - SIDE) * torch.rand(len(classes), 2)
        squares = _coloured_squares(size, corners.tolist(), classes)
        return squares + _BACKGROUND_NOISE * torch.randn_like(squares)

    optimiser = torch.optim.Adam(model.parameters(), _LEARNING_RATE)
    model.train()
    for _ in range(_N_TRAINING_STEPS):
        with torch.enable_grad():
            logits = _logits(model, draw_batch())
            optimiser.zero_grad()
            cross_entropy(logits, classes).backward()
        optimiser.step()
    # `wake` has left the batch norms without memory, so this pass sets their statistics.
    model(draw_batch())
    model.eval()


def _logits(model: nn.Module, images: Tensor) -> Tensor:
    """Return the model's first output. Some models return a record, or auxiliary logits too."""
    return tensors_in(model(images))[0]


def _site_of_coiba(model: nn.Module, images: Tensor) -> Site:
    coiba = CoIBA(model, output="logits")
    attribution = coiba.attribute(images[:1], n_updates=1, seed=0)
    if not attribution.isfinite().all():
        raise ArithmeticError("The map is not finite.")
    return coiba._plans[images.shape[1:]].sites[0]


def _site_of_a_cam(model: nn.Module, images: Tensor) -> Site:
    anatomy = Anatomy(
        partial(_logits, model), named_modules([model]), images.shape[1:], TokenHints()
    )
    last_block = Placement(single=True, is_last=True).choose(anatomy)
    return anatomy.sites(*last_block)[0]


def _answers_at(site: Site, model: nn.Module, images: Tensor) -> LayerAnswers:
    """Return each square's share in each token's answer to all of the changes.

    Shares are taken because, in a random network, a few tokens answer far more than the rest. A
    trained network's `images` change nothing but the squares, and its answers stay as they are.
    """
    (tokens,) = outputs_of(model, [site.module], images, 0)
    features = site.to_image(tokens)
    changes = features[1:] - features[0]
    energies = site.tokens.frame.on_cells(changes.double().square().sum(1, keepdim=True))[:, 0]
    if len(energies) > len(CORNERS):
        energies = energies[: len(CORNERS)] / energies.sum(0)
    return {"layer": site.name, "answers": energies.nan_to_num().tolist()}


def _locate_square(cells: Tensor) -> list[float]:
    """Return the top and left edge of the square-sized window in which the answers are highest."""
    enlarged = interpolate(cells[None, None], (_SEARCH_SIZE, _SEARCH_SIZE), mode="nearest-exact")
    window_means = avg_pool2d(enlarged, int(SIDE * _SEARCH_SIZE), stride=1)[0, 0]
    row, column = divmod(int(window_means.argmax()), len(window_means))
    return [row / _SEARCH_SIZE, column / _SEARCH_SIZE]


def _is_near(place: list[float], corner: tuple[float, float], grid_size: torch.Size) -> bool:
    for edge, true_edge, n_cells in zip(place, corner, grid_size, strict=True):
        tolerance = max(1.5 / n_cells, SIDE / 2)
        if abs(edge - true_edge) > tolerance:
            return False
    return True


def _peaks_in_right_quarters(answers: Tensor) -> bool:
    """Tell whether each square's answers are highest in the quarter of the image that holds it."""
    # The quarters are numbered in reading order.
    highest_quarters = adaptive_avg_pool2d(answers, 2).flatten(1).argmax(1)
    true_quarters = [2 * round(top) + round(left) for top, left in CORNERS]
    return highest_quarters.tolist() == true_quarters


if __name__ == "__main__":
    main()
