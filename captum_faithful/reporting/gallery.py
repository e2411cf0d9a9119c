"""Each method's best and worst maps, over their images."""

import io
import json
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageOps

from captum_common.maps import soft_map

from ..evaluation.database import connected
from ..evaluation.results import Results
from .charts import data_address
from .columns import Column

_SHOWN = 4
_WIDTH = 192
_OPACITY = 0.65


class Picture(NamedTuple):
    image: str
    class_name: str
    confidence: float
    score: float
    photo: str
    overlay: str


def best_and_worst(results: Results, column: Column, method: str) -> dict[str, list[Picture]]:
    values = column.values[method]
    known = np.flatnonzero(~np.isnan(values))
    ranked = known[
        np.argsort(-values[known] if column.higher_is_better else values[known], kind="stable")
    ]
    n_best = min(_SHOWN, (len(ranked) + 1) // 2)
    ends = {"Best": ranked[:n_best], "Worst": ranked[n_best:][::-1][:_SHOWN]}
    return {
        title: [picture(results, method, int(image), values[image]) for image in images]
        for title, images in ends.items()
        if len(images)
    }


def picture(results: Results, method: str, image: int, score: float = np.nan) -> Picture:
    (photo, boxes), heat = (
        stored_photo(results, image),
        heat_of(results, method, results.images[image]),
    )
    photo = at_page_size(photo)
    overlay = overlaid(photo, heat)
    for x0, y0, x1, y1 in boxes * photo.width / heat.shape[1]:
        corners = (x0, y0, max(x1 - 1, x0), max(y1 - 1, y0))
        ImageDraw.Draw(photo).rectangle(corners, outline="lime", width=2)
    name = results.settings["class_names"][results.targets[image]]
    known = results.images[image], name, results.confidences[image], score
    return Picture(*known, address(photo), address(overlay))


def stored_photo(results: Results, image: int) -> tuple[Image.Image, np.ndarray]:
    """With its boxes, (n, 4), in the model's input."""
    with connected(results.path) as db:
        query = "SELECT thumbnail, boxes FROM facts WHERE image = ?"
        thumbnail, boxes = db.execute(query, (image + 1,)).fetchone()
    with Image.open(io.BytesIO(thumbnail), formats=["JPEG"]) as small:
        return small.convert("RGB"), np.reshape(json.loads(boxes or "[]"), (-1, 4))


def heat_of(results: Results, method: str, image: str) -> np.ndarray:
    return soft_map(results.map(method, image)[None, None], "positive")[0, 0].numpy()


def at_page_size(photo: Image.Image) -> Image.Image:
    return ImageOps.contain(photo, (_WIDTH, _WIDTH))


def overlaid(photo: Image.Image, heat: np.ndarray) -> Image.Image:
    colours = Image.fromarray(colormaps["inferno"](heat, bytes=True)[..., :3])
    return Image.blend(photo.convert("L").convert("RGB"), colours.resize(photo.size), _OPACITY)


def address(drawn: Image.Image) -> str:
    buffer = io.BytesIO()
    drawn.save(buffer, "JPEG", quality=82)
    return data_address(buffer.getvalue(), "jpeg")
