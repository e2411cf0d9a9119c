"""Where a layer's tokens lie in the image, and in what order its axes come."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor, nn

from ..checks import check_choice, check_integer
from .blocks import is_token_norm
from .tracing import Call

# B: batch, T: tokens, D: channels, H and W: the grid.
AXES = ("BTD", "TBD", "BDT", "BHWD", "BDHW")
_MOST_EXTRA_TOKENS = 16


@dataclass(frozen=True)
class TokenHints:
    """What the user said; None is left to be found."""

    grid_size: tuple[int, int] | None = None
    n_prefix_tokens: int | None = None
    axes: str | None = None

    def __post_init__(self) -> None:
        if self.grid_size is not None:
            if not isinstance(self.grid_size, Sequence) or len(self.grid_size) != 2:
                raise ValueError(f"grid_size must be (rows, columns), not {self.grid_size!r}.")
            for length in self.grid_size:
                check_integer("grid_size", length)
        if self.n_prefix_tokens is not None:
            check_integer("n_prefix_tokens", self.n_prefix_tokens, minimum=0)
        if self.axes is not None:
            check_choice("axes", self.axes, AXES)


@dataclass(frozen=True)
class TokenMap:
    """The one answer to "where is this token?", for every method that looks inside."""

    axes: str
    shape: tuple[int, int]  # of the grid
    cells: tuple[int | None, ...]  # each token's, in reading order; a class token has none

    @classmethod
    def row_by_row(
        cls, axes: str, shape: tuple[int, int], n_prefix: int = 0, n_after: int = 0
    ) -> "TokenMap":
        return cls(axes, shape, (*[None] * n_prefix, *range(math.prod(shape)), *[None] * n_after))

    @cached_property
    def patches(self) -> list[int]:
        """Each cell's token."""
        tokens = {cell: token for token, cell in enumerate(self.cells)}
        return [tokens[cell] for cell in range(math.prod(self.shape))]

    @property
    def n_prefix(self) -> int:
        """The class, distillation and register tokens before the patches."""
        return min(self.patches)

    def to_tokens(self, output: Tensor) -> Tensor:
        """The layer's output as (batch, tokens, channels)."""
        if len(self.axes) == 4:
            return output.movedim(self.axes.index("D"), -1).flatten(1, 2)
        return output.permute([self.axes.index(axis) for axis in "BTD"])

    def from_tokens(self, tokens: Tensor) -> Tensor:
        if len(self.axes) == 4:
            return tokens.unflatten(1, self.shape).movedim(-1, self.axes.index("D")).contiguous()
        return tokens.permute(["BTD".index(axis) for axis in self.axes]).contiguous()

    def to_image(self, tokens: Tensor) -> Tensor:
        """(batch, tokens, channels) -> (batch, channels, h, w), without the extra tokens."""
        return tokens[:, self.patches].mT.unflatten(2, self.shape)


def find_token_map(
    layer: Call, calls: Sequence[Call], image_size: Sequence[int], hints: TokenHints
) -> TokenMap:
    axes = hints.axes or _find_axes(layer, calls, image_size)
    if len(axes) != len(layer.shape) or layer.shape[axes.index("B")] != 1:
        raise ValueError(
            f"{layer.name!r} returns shape {tuple(layer.shape)} for one image, which is not "
            f"{axes}. Choose a layer that has one row per image, or pass axes= as one of {AXES}."
        )
    if len(axes) == 4:
        height, width = (layer.shape[axes.index(axis)] for axis in "HW")
        return TokenMap.row_by_row(axes, (height, width))
    n_tokens = layer.shape[axes.index("T")]
    from_image = _tokens_from_image(layer, calls)
    if hints.grid_size is not None:
        shape = (int(hints.grid_size[0]), int(hints.grid_size[1]))
    else:
        n_patches = n_tokens if from_image is None else len(from_image)
        if hints.n_prefix_tokens is not None:
            n_patches = n_tokens - hints.n_prefix_tokens
        exact = hints.n_prefix_tokens is not None or n_patches < n_tokens
        shape = _find_shape(layer, calls, image_size, n_patches, exact)
    n_prefix = n_tokens - math.prod(shape)
    if from_image is not None and len(from_image) == math.prod(shape):
        n_prefix = from_image[0]
    if hints.n_prefix_tokens is not None:
        n_prefix = hints.n_prefix_tokens
    if n_prefix < 0 or n_prefix + math.prod(shape) > n_tokens:
        raise ValueError(
            f"{layer.name!r} has {n_tokens} tokens, too few for a grid of {shape} after "
            f"{max(n_prefix, 0)} prefix tokens. Check grid_size and n_prefix_tokens."
        )
    return TokenMap.row_by_row(axes, shape, n_prefix, n_tokens - n_prefix - math.prod(shape))


def _find_axes(layer: Call, calls: Sequence[Call], image_size: Sequence[int]) -> str:
    shape = layer.shape
    if len(shape) == 3:  # traced on one image, so the batch axis is the one of length 1
        return "TBD" if shape[0] > 1 else "BTD"
    if len(shape) != 4:
        raise ValueError(
            f"{layer.name!r} returns shape {tuple(shape)} for one image, which has no positions to "
            "map. Choose a layer before the pooling."
        )
    # The latest module with a known convention that made a tensor of this shape settles it.
    for call in reversed([call for call in calls if call.end <= layer.end and call.shape == shape]):
        if isinstance(call.module, nn.Conv2d | nn.BatchNorm2d):
            return "BDHW"
        if is_token_norm(call.module) or isinstance(call.module, nn.Linear):
            return "BHWD"
    aspect = image_size[0] / image_size[1]
    first, last = (abs(math.log(h / w / aspect)) for h, w in (shape[2:], shape[1:3]))
    return "BHWD" if last < first else "BDHW"


def _tokens_from_image(layer: Call, calls: Sequence[Call]) -> range | None:
    """The tokens that depend on the image before any attention mixes them: the patches."""
    sizes = sorted(layer.shape)
    same = (call for call in calls if call.sees_image and sorted(call.shape) == sizes)
    earliest = next(same, layer)
    places = earliest.varies.flatten().nonzero()[:, 0].tolist()
    n_tokens = max(layer.shape[:2])
    if earliest.varies.numel() != n_tokens or not places:
        return None
    span = range(places[0], places[-1] + 1)
    return span if len(span) == len(places) else None


def _find_shape(
    layer: Call, calls: Sequence[Call], image_size: Sequence[int], n_patches: int, exact: bool
) -> tuple[int, int]:
    """The grid of an earlier convolution, perhaps halved since; else one of square patches."""
    height, width = image_size
    convolved: list[tuple[int, int]] = []
    for call in reversed(calls):
        if call.end < layer.end and isinstance(call.module, nn.Conv2d) and call.sees_image:
            rows, columns = call.shape[-2:]
            convolved += [(-(-rows // 2**k), -(-columns // 2**k)) for k in range(4)]
    square = [(height // patch, width // patch) for patch in range(1, min(image_size) + 1)]
    tiling = [(h, w) for h, w in square if h * width == w * height and height % h == 0]
    slack = 0 if exact else min(_MOST_EXTRA_TOKENS, n_patches // 2)
    for shape in convolved:
        if 0 <= n_patches - math.prod(shape) <= slack:
            return shape
    # Without a convolution as evidence, allow only for the usual extra tokens.
    for family, spare in ((tiling, min(slack, 2)), (square, 0)):
        fitting = sorted({shape for shape in family if 0 <= n_patches - math.prod(shape) <= spare})
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            break
    raise ValueError(
        f"Cannot tell how the tokens of {layer.name!r}, of shape {tuple(layer.shape)}, lie on a "
        f"{height}x{width} image{f' (it could be any of {fitting})' if fitting else ''}. Pass "
        "grid_size=(rows, columns), and n_prefix_tokens= if other tokens follow the patches."
    )
