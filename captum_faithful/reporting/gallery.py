"""Each method's best and worst maps, over their images."""

import io
import json
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw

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
        title: [_picture(results, method, int(image), values[image]) for image in images]
        for title, images in ends.items()
        if len(images)
    }


def _picture(results: Results, method: str, image: int, score: float) -> Picture:
    with connected(results.path) as db:
        query = "SELECT thumbnail, boxes FROM facts WHERE image = ?"
        thumbnail, boxes = db.execute(query, (image + 1,)).fetchone()
    heat = soft_map(results.map(method, results.images[image])[None, None], "positive")[0, 0]
    scale = _WIDTH / max(heat.shape)
    size = max(round(heat.shape[1] * scale), 1), max(round(heat.shape[0] * scale), 1)
    with Image.open(io.BytesIO(thumbnail), formats=["JPEG"]) as small:
        photo = small.convert("RGB").resize(size, Image.Resampling.BICUBIC)
    colours = Image.fromarray(colormaps["inferno"](heat.numpy(), bytes=True)[..., :3])
    overlay = Image.blend(photo.convert("L").convert("RGB"), colours.resize(size), _OPACITY)
    for x0, y0, x1, y1 in np.reshape(json.loads(boxes or "[]"), (-1, 4)) * scale:
        corners = (x0, y0, max(x1 - 1, x0), max(y1 - 1, y0))
        ImageDraw.Draw(photo).rectangle(corners, outline="lime", width=2)
    name = results.settings["class_names"][results.targets[image]]
    return Picture(
        results.images[image],
        name,
        results.confidences[image],
        score,
        *map(_address, (photo, overlay)),
    )


def _address(picture: Image.Image) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=82)
    return data_address(buffer.getvalue(), "jpeg")
