"""The parameter randomisation test (Adebayo et al., NeurIPS 2018): does a map need the weights?

The structural similarity of two maps (Wang et al., IEEE TIP 2004).

Which of a model's weights a stage of the sanity check randomises, and how.
"""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from captum_common.arguments import Call, argument_for_rows
from captum_common.batch import Axes, in_users_layout
from captum_common.checks import check_choice, check_integer
from captum_common.layers.placement import convolutional_stages, transformer_blocks
from captum_common.layers.tracing import ModuleCall, named_modules, trace
from captum_common.maps import along_axes, min_max, summed_map
from captum_common.model_state import put_in_eval_mode
from captum_common.question import Question
from captum_common.score.classes import Output
from captum_common.seeding import seeded_globally

from ._inputs import nan_where_constant

_WINDOW, _SIGMA = 11, 1.5
_C1, _C2 = 0.01**2, 0.03**2


def ssim(attributions: Any, others: Any) -> Tensor:
    """The SSIM of two sets of maps, (B,), from -1 to 1. Higher is more alike.

    Both are summed over channels and scaled to [0, 1], and `others` is resized to the first. The
    window is Gaussian, of 11 pixels and sigma 1.5, and the data range is 1.
    """
    first = summed_map(attributions)
    second = summed_map(others, len(first), first.shape[2:])
    if min(first.shape[2:]) < _WINDOW:
        raise ValueError(
            f"SSIM needs maps of {_WINDOW} pixels a side or more, not {tuple(first.shape[2:])}. "
            "Resize them to the images' size."
        )
    kernel = (-0.5 * ((torch.arange(_WINDOW).double() - _WINDOW // 2) / _SIGMA) ** 2).softmax(0)
    windows = [torch.eye(n).double().unfold(0, _WINDOW, 1) @ kernel for n in first.shape[2:]]
    n_values = _WINDOW ** len(windows)
    scores = []
    for pair in zip(first, second, strict=True):
        a, b = (min_max(one.cpu().double())[0] for one in pair)
        mu_a, mu_b, aa, bb, ab = along_axes(torch.stack([a, b, a * a, b * b, a * b]), windows)
        variances = (aa + bb - mu_a**2 - mu_b**2) * n_values / (n_values - 1)
        covariance = (ab - mu_a * mu_b) * n_values / (n_values - 1)
        luminance = (2 * mu_a * mu_b + _C1) / (mu_a**2 + mu_b**2 + _C1)
        scores.append((luminance * (2 * covariance + _C2) / (variances + _C2)).mean())
    return torch.stack(scores).to(first)


_LOOSE_STD = 0.02  # of tokens and position embeddings, in timm and transformers alike


class Stage(NamedTuple):
    name: str
    alone: list[str]  # the names of modules that have weights of their own
    onwards: list[str]  # those, and all that run later


def find_stages(
    model: nn.Module, question: Question, layers: Sequence[nn.Module | str] | None
) -> list[Stage]:
    names = named_modules([model])
    calls = trace(question.runner.run_other, names, question.batch.inputs.shape[1:])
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


def _whole_model(calls: Sequence[ModuleCall], times: dict[str, int]) -> list[tuple[str, list[str]]]:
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


def sanity_check(
    make_explainer: Callable[[nn.Module], Any],
    model: nn.Module,
    inputs: Any,
    additional_forward_args: Any = None,
    target: Any = None,
    *,
    mode: Literal["cumulative", "independent"] = "cumulative",
    layers: Sequence[nn.Module | str] | None = None,
    seed: int = 0,
    output: Output = "auto",
    options: Mapping[str, Any] | None = None,
    input_axes: Axes = None,
) -> Tensor:
    """The SSIM between a map and the maps of ever more random copies of the model. Lower is better.

    It costs one explanation per stage and image, and one more. Your model is not touched.

    Args:
        make_explainer: From a model to an explainer: a Captum class, or a function such as
            `lambda model: LayerGradCam(model, model.layer4)`. It is called for every stage.
        model: The network itself, since it has to be copied.
        inputs: Images, as the model takes them.
        additional_forward_args: Passed to the model after the images.
        target: None is the trained model's prediction. The class stays the same in every stage.
        mode: "cumulative" randomises a layer and all that run after it; "independent" that alone.
        layers: Modules or their names, one per stage. None is `sanity_check_layers`.
        seed: Fixes the new weights, and the explainer's own random numbers.
        output: What the model returns, as for `dis`.
        options: Passed to the explainer's `attribute`.
        input_axes: The layout of the inputs and the maps, as for `dis`.

    Returns:
        One column per stage, (B, stages). NaN where the trained model's map is constant.

    Examples:
        >>> sanity_check(CoIBA, model, images, layers=["blocks.9", "blocks.6", "blocks.3"])
    """
    check_choice("mode", mode, ("cumulative", "independent"))
    check_integer("seed", seed, minimum=0)
    with _question(model, inputs, additional_forward_args, target, output, input_axes) as question:
        question.read_clean()
        stages = find_stages(model, question, layers)
    images, arguments, targets = (
        question.batch.inputs,
        question.runner.arguments,
        question.targets.tolist(),
    )
    with torch.inference_mode(False):
        spare = copy.deepcopy(model)
    put_in_eval_mode(spare)

    def maps() -> Tensor:
        explainer, found = make_explainer(spare), []
        for example, column in zip(question.batch.examples.split(1), targets, strict=True):
            own = [column] if question.score.is_binary else column  # a bare 0 would be ambiguous
            given: dict[str, Any] = {**(options or {}), "target": own}
            if arguments:
                given["additional_forward_args"] = (
                    *(argument_for_rows(argument, example, len(images)) for argument in arguments),
                )
            image = in_users_layout(images[example], question.batch.axes)
            with seeded_globally(seed):
                attribution = explainer.attribute(image.requires_grad_(), **given)
            found.append(
                summed_map(attribution, len(images[:1]), images[:1].shape[2:], question.batch.axes)
            )
        return torch.cat(found)

    with model.register_forward_pre_hook(_refuse_the_original):
        trained, similarities = maps(), []
    for stage in stages:
        spare.load_state_dict(model.state_dict())
        randomise(spare, stage.onwards if mode == "cumulative" else stage.alone, seed)
        similarities.append(ssim(trained, maps()))
    return nan_where_constant(torch.stack(similarities, dim=1), trained)


def sanity_check_layers(
    model: nn.Module, inputs: Any, additional_forward_args: Any = None, *, input_axes: Axes = None
) -> list[str]:
    """The names of `sanity_check`'s default stages.

    They are "head", each block or stage of a CNN from the last to the first, and "input".
    """
    with _question(model, inputs, additional_forward_args, None, "auto", input_axes) as question:
        return [stage.name for stage in find_stages(model, question, None)]


def _refuse_the_original(*_: Any) -> None:
    raise ValueError(
        "The explainer ran your model, and not the copy that is randomised. Build it from the "
        "argument: lambda copy: Saliency(copy)."
    )


def _question(
    model: nn.Module, inputs: Any, arguments: Any, target: Any, output: Output, axes: Axes
) -> Question:
    if not isinstance(model, nn.Module):
        raise TypeError("The sanity check copies the model, so it must be a torch.nn.Module.")
    return Question(model, Call(inputs, None, target, arguments), output=output, input_axes=axes)
