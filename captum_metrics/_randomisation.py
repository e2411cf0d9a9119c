"""Which of a model's weights a stage of the sanity check randomises, and how."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from captum_common.forward import Forward
from captum_common.layers.blocks import convolutional_stages, transformer_blocks
from captum_common.layers.tracing import Call, named_modules, trace
from captum_common.seeding import seeded_globally

_LOOSE_STD = 0.02  # of tokens and position embeddings, in timm and transformers alike


class Stage(NamedTuple):
    name: str
    alone: list[str]  # the names of modules that have weights of their own
    onwards: list[str]  # those, and all that run later


def find_stages(
    model: nn.Module, forward: Forward, layers: Sequence[nn.Module | str] | None
) -> list[Stage]:
    names = named_modules([model])
    calls = trace(forward.run_other, names, forward.images.shape[1:])
    starts = {call.name: call.start for call in calls}
    owners = [name for module, name in names.items() if list(module.parameters(recurse=False))]
    times = {owner: _start_of(owner, starts) for owner in owners}
    if layers is None:
        groups = _whole_model(calls, times)
    else:
        given = [layers] if isinstance(layers, str | nn.Module) else layers
        chosen = [layer if isinstance(layer, str) else names.get(layer) for layer in given]
        groups = [(str(name), _inside(name, owners)) for name in chosen]
    if not groups:
        raise ValueError("There are no weights to randomise. Check the model and layers.")
    stages = []
    for name, alone in groups:
        first = min(times[owner] for owner in alone)
        stages.append(Stage(name, alone, [owner for owner in owners if times[owner] >= first]))
    return stages


def _start_of(name: str, starts: dict[str, int]) -> int:
    """A module that is never called itself has its weights used by a parent."""
    while name and name not in starts:
        name = name.rpartition(".")[0]
    return starts.get(name, 0)


def _inside(name: str | None, owners: Sequence[str]) -> list[str]:
    if inside := [owner for owner in owners if f"{owner}.".startswith(f"{name}.")]:
        return inside
    raise ValueError(
        f"The model has no weights in {'one of the layers' if name is None else repr(name)}. Pass "
        f"its own modules, or their names, such as {owners[-3:]}."
    )


def _whole_model(calls: Sequence[Call], times: dict[str, int]) -> list[tuple[str, list[str]]]:
    """From the output back: the head, each block (or stage of a CNN), and what comes before."""
    units = transformer_blocks(calls) or convolutional_stages(calls)
    if not units:
        return [(name, [name]) for name in sorted(times, key=times.__getitem__, reverse=True)]
    edges = [("head", units[-1].end), *((unit.name, unit.start) for unit in reversed(units))]
    groups: dict[str, list[str]] = {name: [] for name, _ in [*edges, ("input", 0)]}
    for owner, time in times.items():
        groups[next((name for name, edge in edges if time >= edge), "input")].append(owner)
    return [(name, owners) for name, owners in groups.items() if owners]


def randomise(model: nn.Module, owners: Sequence[str], seed: int) -> None:
    """Draw these modules' weights afresh. A module gets the same ones in every stage."""
    for index, (name, module) in enumerate(model.named_modules()):
        if name in owners:
            with seeded_globally(seed, index), torch.no_grad():
                _reinitialise(module)


def _reinitialise(module: nn.Module) -> None:
    reset, own = (
        getattr(module, "reset_parameters", None),
        [*module.named_parameters(recurse=False)],
    )
    gains = {name for name, weights in own if _is_gain(name, weights, reset)}
    if gains or reset is None or list(module.children()):
        for name, weights in own:
            # A LayerScale starts near zero, which would switch its block off and not randomise it.
            size = weights.float().square().mean().sqrt().item() if name in gains else _LOOSE_STD
            weights.normal_(0, size)
        return
    statistics = [buffer.clone() for buffer in module.buffers()]
    reset()
    for buffer, trained in zip(module.buffers(), statistics, strict=True):
        buffer.copy_(trained)


def _is_gain(name: str, weights: nn.Parameter, reset: object) -> bool:
    named = re.search("gamma|lambda|scale", name) or (name == "weight" and reset is None)
    return bool(named) and weights.squeeze().ndim <= 1
