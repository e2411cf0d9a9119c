"""Choosing the layers that a method works on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..checks import check_block, check_choice
from .anatomy import Anatomy
from .blocks import (
    SITES,
    end_of_stage,
    likely_layers,
    site_in,
    stage_candidates,
    transformer_blocks,
)
from .tracing import Call

Layers = nn.Module | str | Sequence[nn.Module | str]


@dataclass(frozen=True)
class Placement:
    """What the user asked for: either `layer`, or any of the three that steer the search."""

    layer: Layers | None = None
    site: str | None = None
    first_block: int | None = None
    last_block: int | None = None
    single: bool = False  # IBA: only the first of the blocks, and on its output by default

    def __post_init__(self) -> None:
        if self.site is not None:
            check_choice("site", self.site, SITES)
        if self.layer is not None and (self.site, self.first_block, self.last_block) != (None,) * 3:
            raise ValueError("Pass either layer, or site and the blocks' numbers, but not both.")
        entries = self.entries()
        if self.layer is not None and not entries:
            raise ValueError("layer is empty. Leave it out to have the layers found.")
        if not all(isinstance(entry, nn.Module | str) for entry in entries):
            raise TypeError(f"layer must be modules or their names, not {self.layer!r}.")

    def entries(self) -> list[Any]:
        if self.layer is None:
            return []
        return list(self.layer) if isinstance(self.layer, list | tuple) else [self.layer]

    def choose(self, anatomy: Anatomy) -> list[Call]:
        """The layers, in the order in which they run."""
        if self.layer is None:
            found = self._search(anatomy)
            return found[:1] if self.single else found
        calls, names = anatomy.calls, anatomy.names
        given = {call for entry in self.entries() for call in _calls_of(entry, calls, names)}
        if self.single and len(given) > 1:
            raise ValueError(f"IBA takes one layer, not {len(given)}. CoIBA takes several.")
        return sorted(given, key=lambda call: call.end)

    def _search(self, anatomy: Anatomy) -> list[Call]:
        """Blocks, if the late stages have any whose tokens have a place; else those stages."""
        calls, site = anatomy.calls, self.site or ("block" if self.single else "attention")
        n_late = 1 if self.first_block == -1 else 2  # the last layer is in the last stage
        norms = {block: site_in(block, "attention", calls) for block in transformer_blocks(calls)}
        ends = stage_candidates(calls)
        grids = {c: t.shape for c, t in anatomy.token_maps([*norms.values(), *ends]).items()}
        by_grid = ([c for c in ends if grids.get(c) == grid] for grid in set(grids.values()))
        stages = sorted((end_of_stage(own, calls) for own in by_grid if own), key=lambda c: c.end)
        blocks = [block for block, norm in norms.items() if norm in grids]
        block_grids = [grids[norms[block]] for block in blocks]
        late = [grids[stage] for stage in stages[-n_late:]] or block_grids
        if any(grid in late for grid in block_grids) or (blocks and self.site):
            span = self._span(_default_span(block_grids, late), blocks)
            return [site_in(blocks[i], site, calls) for i in span]
        if not stages:
            raise ValueError(
                "Found no layer whose tokens have a place in the image. Use MHE, or pass layer= as "
                f"modules or their names. Likely layers: {likely_layers(calls)}."
            )
        if self.site not in (None, "block"):
            raise ValueError(f"site={self.site!r} needs a transformer, and this model is a CNN.")
        return [stages[i] for i in self._span(range(len(stages))[-2:], stages)]

    def _span(self, default: range, blocks: Sequence[Call]) -> range:
        n = len(blocks)
        first = default[0] if self.first_block is None else check_block(self.first_block, n)
        last = max(default[-1], first)
        if self.last_block is not None:
            last = check_block(self.last_block, n)
        if first > last:
            raise ValueError(f"last_block is {last}, before the first, {first}. Set first_block.")
        return range(first, last + 1)


def _default_span(grids: Sequence[tuple[int, int]], late: Sequence[tuple[int, int]]) -> range:
    """The last two thirds of a plain ViT, or else the late stage with the most blocks."""
    longest = max(reversed(grids), key=lambda grid: (grid in late, grids.count(grid)))
    if grids.count(longest) == len(grids):
        return range(len(grids) // 3, len(grids))
    return range(grids.index(longest), len(grids) - grids[::-1].index(longest))


def _calls_of(
    entry: nn.Module | str, calls: Sequence[Call], names: Mapping[nn.Module, str]
) -> Iterator[Call]:
    module = _module_named(entry, calls, names) if isinstance(entry, str) else entry
    call = next((call for call in calls if call.module is module), None)
    if call is None and isinstance(module, nn.ModuleList | nn.Sequential) and len(module):
        for child in module:  # a list, or a slice of a Sequential, is never called itself
            yield from _calls_of(child, calls, names)
        return
    if call is None:
        problem = "never ran in the forward pass, or returned no tensor"
    elif call.n_calls > 1:
        problem = f"runs {call.n_calls} times in a forward pass"
    elif not call.sees_image:
        problem = "does not depend on the image"
    else:
        yield call
        return
    raise ValueError(
        f"The layer {names[module]!r} {problem}. Choose another, or leave layer out. "
        f"Likely layers: {likely_layers(calls)}."
    )


def _module_named(name: str, calls: Sequence[Call], names: Mapping[nn.Module, str]) -> nn.Module:
    """A name may leave out the wrappers that lead to the model."""
    matches = [module for module, own in names.items() if own == name]
    matches = matches or [module for module, own in names.items() if own.endswith(f".{name}")]
    if len(matches) != 1:
        raise ValueError(
            f"{len(matches) or 'No'} modules are named {name!r}. "
            f"Likely layers: {likely_layers(calls)}."
        )
    return matches[0]
