"""A small CNN and a small ViT that find a square of one colour, and scenes for them."""

import torch
from torch import nn
from toys import Block

RED = (slice(8, 24), slice(40, 56))
GREEN = (slice(40, 56), slice(8, 24))


def scene(size=(64, 64), red=RED, green=GREEN):
    """Faint noise, with a red square and a green one."""
    x = 0.1 * torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(1))
    for channel, square in enumerate([red, green]):
        if square is not None:
            x[0, channel][square] += 3
    return x


def colour_detector(channel, patch):
    """A convolution whose first channel is about 2 on that colour, and under 0 elsewhere."""
    stem = nn.Conv2d(3, 4, patch, patch)
    with torch.no_grad():
        stem.weight *= 0.1
        stem.weight[0] = 0
        stem.weight[0, channel] = 1 / patch**2
        stem.bias[0] = -1
    return stem


def mixing(stride, width):
    """A convolution that passes each channel on, and faintly sees `width` cells."""
    convolution = nn.Conv2d(4, 4, width, stride, width // 2, groups=4, bias=False)
    kernel = torch.full((width, width), 0.3 / width**2)
    kernel[width // 2, width // 2] = 0.7
    convolution.weight.data[:] = kernel
    return nn.Sequential(convolution, nn.LeakyReLU(0.01))


class ColourCNN(nn.Module):
    """Class 1 wins if there is a large square of the colour, but not for scattered blocks."""

    def __init__(self, channel=0):
        super().__init__()
        self.stem = colour_detector(channel, patch=2)
        self.stages = nn.Sequential(nn.AvgPool2d(2), mixing(1, 9), mixing(2, 3))
        self.eval()

    def forward(self, x):
        evidence = self.stages(self.stem(x))[:, 0].flatten(1).square().sum(1)
        return torch.stack([torch.full_like(evidence, 2), evidence], dim=1)


class ColourViT(nn.Module):
    """Class 1 rises with the mean over the tokens of what attention passes on of the colour."""

    def __init__(self, channel=0):
        super().__init__()
        self.stem = colour_detector(channel, patch=8)
        self.blocks = nn.Sequential(*(Block(4) for _ in range(3)))
        self.prefix = nn.Parameter(torch.zeros(1, 1, 4))
        with torch.no_grad():
            for block in self.blocks:
                block.mlp[2].weight *= 0.01
                block.attn.in_proj_weight[:8] *= 0.01
                block.attn.in_proj_weight[8:] = torch.eye(4)
                block.attn.out_proj.weight[:] = torch.eye(4)
        self.eval()

    def forward(self, x):
        patches = self.stem(x).flatten(2).mT
        tokens = self.blocks(torch.cat([self.prefix.expand(len(x), -1, -1), patches], 1))
        evidence = 6 + tokens[:, 0, 0]
        return torch.stack([torch.zeros_like(evidence), evidence], dim=1)


class Around(nn.Module):
    """A function of some networks and of the model's arguments, as a module."""

    def __init__(self, function, *networks):
        super().__init__()
        self.function = function
        self.networks = nn.ModuleList(networks)
        self.eval()

    def forward(self, *arguments):
        return self.function(*self.networks, *arguments)


def mass_in(attribution, square):
    """The share of the first map that lies in the square."""
    plane = attribution[0].sum(0)
    return float(plane[square].sum() / plane.sum())


def peaks_in(attribution, square):
    plane = attribution[0].sum(0)
    return bool(plane[square].max() == plane.max() > 0)
