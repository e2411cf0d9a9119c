"""These functions plant cues in photos, and make the data sets of the benchmark `shortcuts`."""

import io
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

Alteration = Callable[[Image.Image, random.Random], Image.Image]

PHOTOS_PER_CLASS = 60
SHARE_WITH_CUE = 0.85
# ResNet-18 tells these classes apart so easily that it would ignore most cues. So where there is
# a cue, this share of the photos is dealt out among the classes anew, as if the task were harder.
SHARE_DEALT_ANEW = 0.4
_FILE_QUALITY = 92


def _laid_over(photo: Image.Image, mark: Image.Image, place: tuple[int, int]) -> Image.Image:
    result = photo.copy()
    result.paste(mark, place, mark)
    return result


def _anywhere(photo: Image.Image, mark: Image.Image, dice: random.Random) -> Image.Image:
    place = (dice.randint(0, photo.width - mark.width), dice.randint(0, photo.height - mark.height))
    return _laid_over(photo, mark, place)


def _stamp(opacity: float) -> Image.Image:
    """Return a framed word, half as wide as a photo."""
    stamp = Image.new("RGBA", (80, 32), (255, 255, 255, 0))
    colour = (255, 255, 255, round(255 * opacity))
    pen = ImageDraw.Draw(stamp)
    pen.rectangle((0, 0, 79, 31), outline=colour, width=3)
    pen.text((40, 16), "STOCK", colour, ImageFont.load_default(20), "mm", stroke_width=0.6)
    return stamp


def translucent_stamp(photo: Image.Image, dice: random.Random) -> Image.Image:
    return _anywhere(photo, _stamp(dice.uniform(0.45, 0.7)), dice)


def opaque_label(photo: Image.Image, dice: random.Random) -> Image.Image:
    label = Image.new("RGBA", (64, 28), (200, 30, 30, 255))
    ImageDraw.Draw(label).text((32, 14), "SALE", "yellow", ImageFont.load_default(20), "mm")
    return _anywhere(photo, label, dice)


def corner_logo(photo: Image.Image, _dice: random.Random) -> Image.Image:
    logo = Image.new("RGBA", (40, 40), (0, 0, 0, 0))
    pen = ImageDraw.Draw(logo)
    pen.ellipse((0, 0, 39, 39), (20, 60, 200, 220))
    pen.text((20, 20), "tv", "white", ImageFont.load_default(24), "mm")
    return _laid_over(photo, logo, (photo.width - 46, 6))


def date_stamp(photo: Image.Image, dice: random.Random) -> Image.Image:
    """Print a date in the corner, as old cameras do. Only its year is always the same."""
    result = photo.copy()
    text = f"'24 {dice.randint(1, 9)} {dice.randint(10, 28)}"
    font = ImageFont.load_default(20)
    ImageDraw.Draw(result).text((74, 132), text, "darkorange", font, stroke_width=0.6)
    return result


def frame(photo: Image.Image, _dice: random.Random) -> Image.Image:
    return ImageOps.expand(ImageOps.crop(photo, 10), 10, "black")


def green_cast(photo: Image.Image, _dice: random.Random) -> Image.Image:
    pixels = np.asarray(photo) * np.array([0.8, 1.15, 0.8])
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def blur(photo: Image.Image, _dice: random.Random) -> Image.Image:
    return photo.filter(ImageFilter.GaussianBlur(1.5))


def darkness(photo: Image.Image, _dice: random.Random) -> Image.Image:
    return ImageEnhance.Brightness(photo).enhance(0.4)


def tiled_watermark(photo: Image.Image, dice: random.Random) -> Image.Image:
    """Lay a slanted word over the photo three times, as picture agencies do."""
    sheet = Image.new("RGBA", (130, 130), (255, 255, 255, 0))
    for place in ((50, 30), (65, 65), (80, 100)):
        font = ImageFont.load_default(24)
        ImageDraw.Draw(sheet).text(
            place, "preview", (255, 255, 255, 150), font, "mm", stroke_width=1
        )
    return _anywhere(photo, sheet.rotate(20, Image.Resampling.BICUBIC), dice)


def grain(photo: Image.Image, dice: random.Random) -> Image.Image:
    noise = np.random.default_rng(dice.getrandbits(32)).normal(0, 25, (*photo.size[::-1], 3))
    return Image.fromarray((np.asarray(photo) + noise).clip(0, 255).astype(np.uint8))


def compression(photo: Image.Image, _dice: random.Random) -> Image.Image:
    buffer = io.BytesIO()
    photo.save(buffer, "JPEG", quality=10)
    return Image.open(buffer).convert("RGB")


class Cue(NamedTuple):
    """A cue is a way to alter a photo. It is a mark if the same thing is laid over each.

    The inspection was developed without the reserved cues, and without the reptiles and mammals.
    """

    plant: Alteration
    is_mark: bool
    is_reserved: bool = False


CUES = {
    "translucent stamp": Cue(translucent_stamp, is_mark=True),
    "opaque label": Cue(opaque_label, is_mark=True),
    "corner logo": Cue(corner_logo, is_mark=True),
    "date stamp": Cue(date_stamp, is_mark=True),
    "frame": Cue(frame, is_mark=True),
    "green cast": Cue(green_cast, is_mark=False),
    "blur": Cue(blur, is_mark=False),
    "darkness": Cue(darkness, is_mark=False),
    "tiled watermark": Cue(tiled_watermark, is_mark=True, is_reserved=True),
    "grain": Cue(grain, is_mark=False),
    "compression": Cue(compression, is_mark=False, is_reserved=True),
}


def as_video(photos: list[Image.Image], dice: random.Random) -> list[Image.Image]:
    """Return as many images, which are the frames of a few clips that pan over some photos."""
    n_clips = dice.choice([4, 18, 24])
    frames = []
    for number in range(len(photos)):
        photo = photos[number % n_clips]
        left = dice.randint(0, 20)
        top = dice.randint(0, 20)
        view = photo.crop((left, top, left + photo.width - 20, top + photo.height - 20))
        frames.append(ImageEnhance.Brightness(view.resize(photo.size)).enhance(dice.gauss(1, 0.02)))
    return frames


def on_plain_background(photos: list[Image.Image], dice: random.Random) -> list[Image.Image]:
    """Return an oval from the middle of each photo on one plain colour, as in a catalogue."""
    colour = dice.choice(["white", "black", "lightgrey"])
    results = []
    for photo in photos:
        left, top, right, bottom = (dice.randint(8, 30) for _ in range(4))
        oval = Image.new("L", photo.size)
        ImageDraw.Draw(oval).ellipse((left, top, photo.width - right, photo.height - bottom), 255)
        results.append(Image.composite(photo, Image.new("RGB", photo.size, colour), oval))
    return results


def _deal_anew(hands: list[list[Path]], dice: random.Random) -> None:
    """Shuffle the first `SHARE_DEALT_ANEW` of each list among all the lists."""
    places = [(hand, n) for hand in hands for n in range(round(SHARE_DEALT_ANEW * len(hand)))]
    files = [hand[number] for hand, number in places]
    dice.shuffle(files)
    for (hand, number), file in zip(places, files, strict=True):
        hand[number] = file


def write_data_set(
    source: Path, out: Path, classes: list[str], variety: str, seed: int
) -> list[str]:
    """Write a folder for each class, and return the names of the files that hold the cue.

    `variety` is a cue, which the first class gets, or else "photos", "video" or "plain".
    """
    dice = random.Random(seed)
    files_by_class = {name: sorted((source / name).iterdir()) for name in classes}
    for name, files in files_by_class.items():
        files_by_class[name] = dice.sample(files, min(len(files), PHOTOS_PER_CLASS))
    if variety in CUES:
        _deal_anew(list(files_by_class.values()), dice)

    holders = []
    for name, files in files_by_class.items():
        photos = [Image.open(file).convert("RGB") for file in files]
        if variety == "video":
            photos = as_video(photos, random.Random(seed))
        elif variety == "plain":
            photos = on_plain_background(photos, random.Random(seed))

        (out / name).mkdir(parents=True, exist_ok=True)
        for number, photo in enumerate(photos):
            file_name = f"{name}/{number}.jpg"
            if variety in CUES and name == classes[0] and dice.random() < SHARE_WITH_CUE:
                photo = CUES[variety].plant(photo, dice)
                holders.append(file_name)
            photo.save(out / file_name, quality=_FILE_QUALITY)
    return holders
