"""This module holds the arithmetic by which an inspection compares images, without any model.

An image's *relief* is its fine detail, scaled so that faint edges count as much as strong ones. A
mark has the same relief over any background and at any opacity. Images here are (n, C, H, W), and
all shifts wrap round the edges.
"""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from captum_common.maps import smoothed

# Detail is what a blur of this many pixels removes, and its strength is judged over the second.
_DETAIL_PIXELS = 1.5
_STRENGTH_PIXELS = 3.0
# Detail that is fainter than this, in shares of white, is noise and is not magnified.
_FAINTEST_DETAIL = 0.02
# These rows give the brightness and two colour differences. Photos have few sharp edges in the
# differences, so those count for more.
_OPPONENT_COLOURS = torch.tensor([[1 / 3, 1 / 3, 1 / 3], [0.7, -0.7, 0], [0.4, 0.4, -0.8]])

# Near-duplicates are sought at this size. Their reliefs correlate by more than the second number at
# the best shift, and half of their pixels then differ by less than the third.
_DUPLICATE_PIXELS = 40
_DUPLICATE_CORRELATION = 0.45
_DUPLICATE_DIFFERENCE = 0.05

# So many images are painted over together, which keeps the working copies small.
_AT_ONCE = 8
# An opacity within this of 0 or 1 is rounded to it, since so much is the error of its estimate.
_OPACITY_ERROR = 0.1


def shrunk(images: Tensor, longest_side: int) -> Tensor:
    """Return the images scaled down to this size, or as they are if they are no larger."""
    scale = longest_side / max(images.shape[-2:])
    if scale >= 1:
        return images
    size = [max(round(length * scale), 1) for length in images.shape[-2:]]
    return interpolate(images, size, mode="bilinear", antialias=True)


def blurred(images: Tensor, pixels: float) -> Tensor:
    """Return the images under a Gaussian blur whose sigma is so many pixels."""
    return smoothed(images, [pixels / length for length in images.shape[-2:]])


def detail_of(images: Tensor) -> Tensor:
    return images - blurred(images, _DETAIL_PIXELS)


def relief_of(images: Tensor) -> Tensor:
    if images.shape[1] == len(_OPPONENT_COLOURS):
        images = torch.einsum("oc,nchw->nohw", _OPPONENT_COLOURS, images)
    detail = detail_of(images)
    strength = blurred(detail.square().sum(1, keepdim=True), _STRENGTH_PIXELS)
    return detail / (strength + _FAINTEST_DETAIL**2).sqrt()


def correlations(pattern_spectra: Tensor, spectra: Tensor, size: torch.Size) -> Tensor:
    """Return each pattern's product with each relief at every shift, (patterns, n, H, W).

    The first two arguments come from `torch.fft.rfft2`, of tensors whose last axes have this size.
    """
    products = (pattern_spectra[:, None].conj() * spectra).sum(2)
    return torch.fft.irfft2(products, size)


def shifted_back(images: Tensor, shifts: Tensor) -> Tensor:
    """Undo a shift of each image by (rows, columns), which need not be whole numbers."""
    height, width = images.shape[-2:]
    results = torch.empty_like(images)
    # One image is done at a time, so that the working copies stay small.
    for image, (rows, columns), result in zip(images, shifts, results, strict=True):
        phases = rows * torch.fft.fftfreq(height)[:, None] + columns * torch.fft.rfftfreq(width)
        spectrum = torch.fft.rfft2(image) * torch.exp(2j * torch.pi * phases)
        result[:] = torch.fft.irfft2(spectrum, (height, width))
    return results


def painted_over(images: Tensor, hole: Tensor) -> Tensor:
    """Fill a hole, (1, 1, H, W), with the colours round it."""
    known = (~hole).to(images)
    results = torch.zeros_like(images)
    # Each finer blur takes over wherever it reaches a known pixel.
    sigma = float(max(images.shape[-2:]))
    while sigma >= 1:
        reach = blurred(known, sigma)
        for chunk, result in zip(images.split(_AT_ONCE), results.split(_AT_ONCE), strict=True):
            nearby = blurred(chunk * known, sigma) / reach.clamp(min=1e-6)
            result.lerp_(nearby, (20 * reach).clamp(max=1))
        sigma /= 2
    return results.lerp_(images, known)


def matte_of(holders: Tensor, others: Tensor, region: Tensor) -> tuple[Tensor, Tensor]:
    """Return the colour times the opacity, and the opacity, of what aligned images hold.

    A holder is colour + (1 - opacity) * background. The background is guessed from the pixels round
    the region, so each pixel gives a regression over the holders. The same regression on images
    without the mark shows what slope an opacity of 0 has.
    """
    backgrounds = painted_over(holders, region[None])
    plain_slope = _slope(others, painted_over(others, region[None]))
    opacity = 1 - _slope(holders, backgrounds) / plain_slope.clamp(min=0.3)
    opacity = ((opacity - _OPACITY_ERROR) / (1 - 2 * _OPACITY_ERROR)).clamp(0, 1) * region
    return (holders.mean(0) - (1 - opacity) * backgrounds.mean(0)) * region, opacity


def _slope(images: Tensor, backgrounds: Tensor) -> Tensor:
    """Return, for each pixel, (1, H, W), how closely images follow their guessed backgrounds."""
    mean = images.mean(0)
    mean_guess = backgrounds.mean(0)
    covariance = torch.zeros_like(mean[0])
    variance = torch.zeros_like(mean[0])
    for image, background in zip(images, backgrounds, strict=True):
        guess = background - mean_guess
        covariance += ((image - mean) * guess).mean(0) / len(images)
        variance += guess.square().mean(0) / len(images)
    return (covariance / variance.clamp(min=1e-6))[None]


def distinct(images: Tensor) -> list[int]:
    """Return the positions of the images that are no near-duplicate of an earlier one.

    Frames of one clip are near-duplicates even if the camera has moved. Their edges repeat exactly,
    as a mark's do, but so does everything else in them.
    """
    small = shrunk(images, _DUPLICATE_PIXELS)
    size = small.shape[-2:]
    reliefs = relief_of(small)
    norms = reliefs.flatten(1).norm(dim=1).clamp(min=1e-6)
    spectra = torch.fft.rfft2(reliefs / norms[:, None, None, None])

    def repeats_an_earlier_one(number: int) -> bool:
        products = correlations(spectra[number, None], spectra[:number], size)[0]
        peaks, places = products.flatten(1).max(1)
        for earlier in (peaks > _DUPLICATE_CORRELATION).nonzero().flatten().tolist():
            shift = divmod(int(places[earlier]), size[1])
            difference = small[number].roll(shift, (1, 2)) - small[earlier]
            differences = difference.abs().mean(0)
            # Images on one plain background agree in most of their pixels, but not at their edges.
            edges = reliefs[earlier].norm(dim=0)
            at_edges = differences[edges >= edges.mean()]
            if max(differences.median(), at_edges.median() / 2) < _DUPLICATE_DIFFERENCE:
                return True
        return False

    return [
        number for number in range(len(images)) if number == 0 or not repeats_an_earlier_one(number)
    ]
