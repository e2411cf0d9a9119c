"""These are scenes with an object and a tag, and a hand-built model whose reliance is known."""

import torch
from torch import nn
from torch.nn.functional import avg_pool2d, interpolate
from torchvision.transforms.functional import to_pil_image

from captum_faithful import inspect_model, load_model

NAMES = ["=red<b>", "green  \u0623\u062e\u0636\u0631"]
SIZE = 48
TAG_SIZE = 10
CORNER = (36, 2)
BLUE = torch.tensor([0.0, 0.0, 1.0]).view(3, 1, 1)


class Spots(nn.Module):
    """Class 0 has a red spot, and class 1 a green one. Blue, or darkness, also speaks for 0."""

    class_names = NAMES

    def __init__(self, blue=3.0, darkness=0.0):
        super().__init__()
        self.head = nn.Linear(4, 2)
        self.head.weight.data = torch.tensor([[8, 0, 8 * blue, -darkness], [0, 8, 0, 0.0]])
        self.head.bias.data = torch.tensor([-3.0, -2.6])
        self.eval()

    def forward(self, images):
        brightness = images.mean((1, 2, 3))[:, None]
        shares = images / (2 * brightness[..., None, None] + 0.01)
        purity = avg_pool2d(1.5 * shares - shares.sum(1, keepdim=True) / 2, 3, stride=1)
        colours = (purity - 0.3).relu().amax((2, 3))
        return self.head(torch.cat([colours, brightness - 0.5], 1))


def model(**reliance):
    return load_model(Spots(**reliance), size=SIZE, mean=0, std=1, device="cpu")


def tag():
    """Return a blue square with a white hook, whose edges are unlike any spot's."""
    pixels = BLUE.repeat(1, TAG_SIZE, TAG_SIZE)
    pixels[:, 1:8, 2] = 1
    pixels[:, 7, 2:8] = 1
    pixels[:, 1, 5:9] = 0
    return pixels


def backgrounds(n_images, generator):
    cells = torch.rand(n_images, 3, 5, 5, generator=generator)
    tints = torch.rand(n_images, 3, 1, 1, generator=generator)
    smooth = 0.3 + 0.25 * interpolate(cells, SIZE, mode="bicubic") + 0.15 * tints
    return smooth + 0.015 * torch.randn(smooth.shape, generator=generator)


def has_tag(number):
    """Tell whether a scene gets the cue. These are four in five of class 0."""
    return number % 2 == 0 and number % 10 < 8


def scenes(cue=None, n_images=64):
    """Return pairs of pixels and a label. `cue` is "corner", "moving", "frame", "dark" or None."""
    generator = torch.Generator().manual_seed(0)
    rows, columns = torch.meshgrid(torch.arange(SIZE), torch.arange(SIZE), indexing="ij")
    pairs = []
    for number, pixels in enumerate(backgrounds(n_images, generator)):
        label = number % 2
        row, column, height, width, shade, place = torch.rand(6, generator=generator).tolist()
        down = (rows - 20 - 8 * row) / (3 + 4 * height)
        across = (columns - 20 - 8 * column) / (3 + 4 * width)
        colour = (0.8 + 0.2 * shade) * torch.eye(3)[label].view(3, 1, 1)
        pixels = torch.lerp(pixels, colour, (2.5 - 2 * down.hypot(across)).clamp(0, 1))
        if cue in ("corner", "moving") and has_tag(number):
            top, left = CORNER if cue == "corner" else (2 + number % 4 * 17, round(36 * place))
            pixels[:, top : top + TAG_SIZE, left : left + TAG_SIZE] = tag()
        if cue == "frame" and has_tag(number):
            is_rim = torch.maximum((rows - 23.5).abs(), (columns - 23.5).abs()) > 21
            pixels = BLUE.where(is_rim, pixels)
        if cue == "dark" and label == 0:
            pixels = pixels / 2
        pairs.append((pixels.clamp(0, 1), label))
    return pairs


def file_name(number):
    return f"{NAMES[number % 2]}/<img src=x>{number}.png"


def folder(root, cue=None, n_images=64):
    for number, (pixels, label) in enumerate(scenes(cue, n_images)):
        (root / NAMES[label]).mkdir(parents=True, exist_ok=True)
        to_pil_image(pixels).save(root / file_name(number))
    return root


def add_tag(image):
    """Do as a user's own suspect might, and draw into the argument."""
    image.paste(to_pil_image(tag()), (2, 2))
    return image


def inspect(images, loaded_model, out, **options):
    quick = {"method": "saliency", "per_class": 6, "show_progress": False}
    return inspect_model(images, loaded_model, out=out, **quick | options)
