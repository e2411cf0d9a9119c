"""The search for marks, duplicates and properties looks at images alone, so truth is at hand."""

import pytest
import tagged
import torch
from PIL import Image, ImageDraw, ImageFont

from captum_faithful import sample_photo
from captum_faithful.inspection.cues import Mark, cue_from
from captum_faithful.inspection.overlays import find_overlays
from captum_faithful.inspection.pixels import to_photo, to_pixels
from captum_faithful.inspection.properties import PROPERTIES
from captum_faithful.inspection.relief import distinct
from captum_faithful.inspection.trials import Answers


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(("seed", "opacity"), [(0, 0.5), (1, 0.7), (2, 1.0)])
def test_a_mark_is_recovered_without_its_backgrounds(seed, opacity):
    generator = seeded(seed)
    images, others = tagged.backgrounds(80, generator).chunk(2)
    marked = images.clone()
    for pixels in marked[:30]:
        top, left = torch.randint(2, 36, (2,), generator=generator).tolist()
        pixels[:, top : top + 10, left : left + 10].lerp_(tagged.tag(), opacity)
    assert find_overlays(images, others) == []
    assert find_overlays(marked, marked.flip(0)) == []

    (overlay,) = find_overlays(marked, others)
    assert len(overlay.shifts) == 30
    stored = cue_from(Mark(overlay).description()).overlay
    # Over grey, the recovered mark must look as the true one does.
    change = stored.colour - 0.5 * stored.opacity
    true_change = opacity * (tagged.tag() - 0.5)
    products = torch.nn.functional.conv2d(change[None], true_change[None])
    assert products.max() / (change.norm() * true_change.norm()) > 0.9
    assert change.norm() == pytest.approx(true_change.norm().item(), rel=0.15)


def test_a_date_is_found_although_its_digits_vary():
    generator = seeded(0)
    images, others = (
        tagged.backgrounds(80, generator).repeat_interleave(2, 2).repeat_interleave(2, 3).chunk(2)
    )
    dated = []
    for number, pixels in enumerate(images):
        photo = to_photo(pixels)
        text = f"'24 {number % 9} {10 + 7 * number % 19}"
        ImageDraw.Draw(photo).text((40, 78), text, "orange", ImageFont.load_default(12))
        dated.append(to_pixels(photo))
    (overlay,) = find_overlays(torch.stack(dated), others)
    assert len(overlay.shifts) == 40


def test_an_object_of_one_colour_is_no_mark():
    images = torch.stack([pixels for pixels, _ in tagged.scenes()])
    assert find_overlays(images[::2], images[1::2]) == []


def test_frames_of_a_panning_clip_count_as_one():
    photo = to_pixels(Image.open(sample_photo()).convert("RGB").resize((200, 140)))
    frames = [photo[:, step : step + 120, 2 * step : 2 * step + 120] for step in (0, 2, 5)]
    assert distinct(torch.stack([*frames, frames[0].flip(1), frames[0].transpose(1, 2)])) == [
        0,
        3,
        4,
    ]


@pytest.mark.parametrize("name", PROPERTIES)
def test_a_property_s_measure_rises_with_its_amounts(name):
    """The amount that reaches a class's value is interpolated, which needs this."""
    pixels = to_pixels(Image.open(sample_photo()).convert("RGB").resize((160, 112)))
    each = PROPERTIES[name]
    changed = [each.change(pixels, amount, seeded(0)).clamp(0, 1) for amount in each.amounts]
    measures = [each.measure(image) for image in changed]
    assert measures == sorted(set(measures))


@pytest.mark.parametrize(
    ("distance", "rise", "control_rise", "is_confirmed"),
    [
        (4, 1.5, 0, True),
        (4, 3, 3, False),
        (4, 0.5, 0, False),
        (40, 1.5, 0, False),
        (40, 3, 0, True),
    ],
)
def test_a_shift_counts_if_it_is_large_beyond_the_control(
    distance, rise, control_rise, is_confirmed
):
    def log_odds(mean, seed):
        values = mean + 0.2 * torch.randn(60, generator=seeded(seed))
        return torch.stack([values, -values], 1)

    means = (-distance, rise - distance, control_rise - distance)
    effect = Answers(*map(log_odds, means, range(3))).effect_on(0)
    assert effect.shift == pytest.approx(rise - control_rise, abs=0.1)
    assert effect.shift_error == pytest.approx(0.2 * (2 / 60) ** 0.5, rel=0.3)
    assert effect.is_confirmed == is_confirmed
