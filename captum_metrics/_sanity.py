"""The sanity check (Adebayo et al., NeurIPS 2018) asks whether a map depends on the weights.

It randomises a copy of the model in stages, from the output back to the input, and explains the
same images after each stage. If the maps stay alike, as measured by SSIM, they say nothing about
what the model has learnt.

In this module, an *owner* is the name of a module that holds weights itself, and not only through
its children. A *time* is a position in a traced forward pass, so it tells which module runs first.
"""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from captum_common.arguments import Call, Target, argument_for_rows
from captum_common.axes import Axes
from captum_common.checks import check_choice, check_integer
from captum_common.layers.explainer import columns_for
from captum_common.layers.placement import convolutional_stages, transformer_blocks
from captum_common.layers.tracing import ModuleCall, named_modules, trace
from captum_common.maps import along_axes, gaussian_kernel, min_max, summed_map
from captum_common.model_state import put_in_eval_mode
from captum_common.question import Question
from captum_common.score.classes import Output
from captum_common.seeding import seeded_globally

from ._inputs import Attributions, Images, nan_where_constant

# These are the settings of the SSIM paper, for a data range of 1. Its constants C1 and C2 keep the
# denominators of the formula away from zero.
_WINDOW_SIZE = 11
_WINDOW_SIGMA = 1.5
_C1 = 0.01**2
_C2 = 0.03**2
# Weights that their module cannot reset, such as tokens and position embeddings, are drawn with
# this standard deviation. Both timm and transformers initialise them so.
_DEFAULT_WEIGHT_STD = 0.02


def sanity_check(
    make_explainer: Callable[[nn.Module], Any],
    model: nn.Module,
    inputs: Images,
    additional_forward_args: Any = None,
    target: Target = None,
    *,
    mode: Literal["cumulative", "independent"] = "cumulative",
    layers: Sequence[nn.Module | str] | None = None,
    seed: int = 0,
    output: Output = "auto",
    options: Mapping[str, Any] | None = None,
    input_axes: Axes = None,
) -> Tensor:
    """Return how alike the maps stay as the model's weights are randomised. Lower is better.

    A copy of the model is randomised in stages, and each stage's map is compared with the trained
    model's by `ssim`. Each image is explained once per stage, and once for the trained model. Your
    model is not changed.

    Args:
        make_explainer: A function from a model to an explainer, which is called for every stage.
            It may be a Captum class, or a function such as
            `lambda model: LayerGradCam(model, model.layer4)`.
        model: The network itself, since it has to be copied.
        inputs: Images, as the model takes them.
        additional_forward_args: Further arguments, which the model gets after the images.
        target: The class, which stays the same in every stage. None is the trained model's
            prediction.
        mode: "cumulative" randomises a layer and all that run after it. "independent" randomises
            that layer alone.
        layers: Modules or their names, one per stage. None is `sanity_check_layers`.
        seed: The seed of the new weights, and of the explainer's own random numbers.
        output: What the model returns, as for `dis`.
        options: Further keywords for the explainer's `attribute`.
        input_axes: The layout of the inputs and the maps, as for `dis`.

    Returns:
        One column per stage, (B, stages). It is NaN where the trained model's map is constant.

    Examples:
        >>> sanity_check(CoIBA, model, images, layers=["blocks.9", "blocks.6", "blocks.3"])
    """
    check_choice("mode", mode, ("cumulative", "independent"))
    check_integer("seed", seed, minimum=0)
    _check_is_module(model)
    call = Call(inputs, target=target, additional_forward_args=additional_forward_args)
    with Question(model, call, output=output, input_axes=input_axes) as question:
        question.read_clean()  # This settles the targets.
        stages = _find_stages(model, question, layers)

    # Weights that were copied in inference mode could not serve a method that needs gradients.
    with torch.inference_mode(False):
        model_copy = copy.deepcopy(model)
    put_in_eval_mode(model_copy)
    with model.register_forward_pre_hook(_refuse_the_original):
        trained_maps = _explain_each(make_explainer(model_copy), question, options, seed)

    similarities = []
    for stage in stages:
        model_copy.load_state_dict(model.state_dict())
        owners = stage.cumulative_owners if mode == "cumulative" else stage.owners
        randomise(model_copy, owners, seed)
        stage_maps = _explain_each(make_explainer(model_copy), question, options, seed)
        similarities.append(ssim(trained_maps, stage_maps))
    return nan_where_constant(torch.stack(similarities, dim=1), trained_maps)


def sanity_check_layers(
    model: nn.Module,
    inputs: Images,
    additional_forward_args: Any = None,
    *,
    input_axes: Axes = None,
) -> list[str]:
    """Return the names of the default stages of `sanity_check`.

    The first is "head" and the last is "input". Between them come the blocks of a transformer, or
    the main groups of layers of a CNN, from the last to the first.
    """
    _check_is_module(model)
    call = Call(inputs, additional_forward_args=additional_forward_args)
    with Question(model, call, input_axes=input_axes) as question:
        return [stage.name for stage in _find_stages(model, question, layers=None)]


def ssim(attributions: Attributions, others: Attributions) -> Tensor:
    """Return the structural similarity of two sets of maps, (B,), from -1 to 1. 1 means equal.

    This is the SSIM of Wang et al. (IEEE TIP 2004), with a Gaussian window of 11 pixels and sigma
    1.5, and a data range of 1. Both sets are summed over their channels and scaled to [0, 1], and
    `others` is resized to the size of `attributions`.
    """
    first_maps = summed_map(attributions)
    size = tuple(first_maps.shape[2:])
    second_maps = summed_map(others, len(first_maps), size)
    if min(size) < _WINDOW_SIZE:
        raise ValueError(
            f"SSIM needs maps of {_WINDOW_SIZE} pixels a side or more, not {size}. "
            "Resize them to the images' size."
        )
    window_matrices = [_window_matrix(length) for length in size]
    scores = [
        _ssim_of_pair(first_map, second_map, window_matrices)
        for first_map, second_map in zip(first_maps, second_maps, strict=True)
    ]
    return torch.stack(scores).to(first_maps)


def randomise(model: nn.Module, owners: Sequence[str], seed: int) -> None:
    """Draw the weights of these modules afresh. A module gets the same ones in every stage."""
    for index, (name, module) in enumerate(model.named_modules()):
        if name in owners:
            with seeded_globally(seed, stream=index), torch.no_grad():
                _reinitialise(module)


def _check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError("The sanity check copies the model, so it must be a torch.nn.Module.")


def _refuse_the_original(*_: object) -> NoReturn:
    """Raise an error. As a hook on the user's model, this catches an explainer that runs it."""
    raise ValueError(
        "The explainer ran your model, and not the copy that is randomised. Build it from the "
        "argument: lambda copy: Saliency(copy)."
    )


def _explain_each(
    explainer: Any, question: Question, options: Mapping[str, Any] | None, seed: int
) -> Tensor:
    """Return the explainer's map of each example, (B, 1, *size).

    The examples are explained one at a time, each under the same seed. That way, the map of a
    random explainer does not depend on the rest of the batch.
    """
    batch = question.batch
    maps = []
    for example, target in zip(batch.examples.split(1), question.targets.tolist(), strict=True):
        keywords = dict(options or {})
        # A model with one output p stands for the classes (1 - p, p). There, `target=0` is refused
        # as ambiguous, while `target=[0]` means the class 1 - p.
        keywords["target"] = [target] if question.score.is_binary else target
        if question.runner.arguments:
            keywords["additional_forward_args"] = tuple(
                argument_for_rows(argument, example, len(batch))
                for argument in question.runner.arguments
            )
        image = batch.in_users_layout(batch.inputs[example]).requires_grad_()
        with seeded_globally(seed):
            attribution = explainer.attribute(image, **keywords)
        maps.append(summed_map(attribution, n_examples=1, size=batch.size, axes=batch.axes))
    return torch.cat(maps)


class _Stage(NamedTuple):
    """A stage names the modules that are randomised together.

    Attributes:
        name: The name of its layer.
        owners: The owners in that layer.
        cumulative_owners: Those owners, and all that run after the first of them.
    """

    name: str
    owners: list[str]
    cumulative_owners: list[str]


def _find_stages(
    model: nn.Module, question: Question, layers: Sequence[nn.Module | str] | None
) -> list[_Stage]:
    """Return a stage for each of the user's layers, or else the default stages."""
    module_names = named_modules([model])
    run = partial(columns_for, question)
    calls = trace(run, module_names, question.batch.inputs.shape[1:]).calls
    owner_times = _owner_times(module_names, calls)
    if layers is None:
        stages = _default_stages(calls, owner_times)
    else:
        stages = _stages_of_layers(layers, module_names, owner_times)
    if not stages:
        raise ValueError("There are no weights to randomise. Check the model and layers.")
    return stages


def _owner_times(
    module_names: Mapping[nn.Module, str], calls: Sequence[ModuleCall]
) -> dict[str, int]:
    """Return every owner of the model, with the time at which its weights are used."""
    start_times = {call.name: call.start for call in calls}
    owner_times = {}
    for module, name in module_names.items():
        has_weights = len(list(module.parameters(recurse=False))) > 0
        if has_weights:
            owner_times[name] = _time_of_use(name, start_times)
    return owner_times


def _time_of_use(name: str, start_times: Mapping[str, int]) -> int:
    """Return when a module starts to run.

    A module that is never called has its weights used by an ancestor, so it gets the time of the
    nearest ancestor that is called.
    """
    while name and name not in start_times:
        name, _, _ = name.rpartition(".")
    return start_times.get(name, 0)


def _default_stages(calls: Sequence[ModuleCall], owner_times: Mapping[str, int]) -> list[_Stage]:
    """Return a stage for the head, for each block from last to first, and for the input layers.

    A CNN's blocks are those that `convolutional_stages` finds. In a model without blocks, each
    owner is a stage.
    """
    blocks = transformer_blocks(calls)
    if not blocks:
        blocks = convolutional_stages(calls)
    if not blocks:
        latest_first = sorted(owner_times, key=lambda owner: owner_times[owner], reverse=True)
        return [_make_stage(owner, [owner], owner_times) for owner in latest_first]

    stage_names = ["head", *(block.name for block in reversed(blocks)), "input"]
    owners_by_stage: dict[str, list[str]] = {name: [] for name in stage_names}
    for owner, time in owner_times.items():
        owners_by_stage[_stage_name_at(time, blocks)].append(owner)
    return [
        _make_stage(name, owners, owner_times) for name, owners in owners_by_stage.items() if owners
    ]


def _stage_name_at(time: int, blocks: Sequence[ModuleCall]) -> str:
    """Return the name of the default stage that is running at this time."""
    if time >= blocks[-1].end:
        return "head"
    for block in reversed(blocks):
        if time >= block.start:
            return block.name
    return "input"


def _stages_of_layers(
    layers: Sequence[nn.Module | str] | nn.Module,
    module_names: Mapping[nn.Module, str],
    owner_times: Mapping[str, int],
) -> list[_Stage]:
    """Return a stage for each layer that the user gave, or refuse a layer that has no weights."""
    if isinstance(layers, str | nn.Module):
        layers = [layers]
    all_owners = list(owner_times)
    stages = []
    for layer in layers:
        name = layer if isinstance(layer, str) else module_names.get(layer)
        if name is None:
            _refuse_layer("one of the layers", all_owners)
        owners = [owner for owner in all_owners if owner == name or owner.startswith(f"{name}.")]
        if not owners:
            _refuse_layer(repr(name), all_owners)
        stages.append(_make_stage(name, owners, owner_times))
    return stages


def _refuse_layer(description: str, all_owners: list[str]) -> NoReturn:
    raise ValueError(
        f"The model has no weights in {description}. Pass its own modules, or their names, such "
        f"as {all_owners[-3:]}."
    )


def _make_stage(name: str, owners: list[str], owner_times: Mapping[str, int]) -> _Stage:
    start_time = min(owner_times[owner] for owner in owners)
    cumulative_owners = [owner for owner, time in owner_times.items() if time >= start_time]
    return _Stage(name, owners, cumulative_owners)


def _reinitialise(module: nn.Module) -> None:
    """Draw new values for the weights that a module holds itself, and leave its children alone."""
    weights_by_name = dict(module.named_parameters(recurse=False))
    reset_parameters = getattr(module, "reset_parameters", None)
    gain_names = {
        name
        for name, weights in weights_by_name.items()
        if _is_gain(name, weights, module_can_reset=reset_parameters is not None)
    }
    # `reset_parameters` is avoided in two cases. In a module with children, it may reset those too.
    # And it would put a gain (a learnt factor, such as LayerScale's) back near zero, which switches
    # a block off instead of randomising it.
    has_children = len(list(module.children())) > 0
    if reset_parameters is not None and not has_children and not gain_names:
        _reset_but_keep_buffers(module, reset_parameters)
        return
    for name, weights in weights_by_name.items():
        if name in gain_names:
            root_mean_square = weights.float().square().mean().sqrt().item()
            weights.normal_(0, root_mean_square)
        else:
            weights.normal_(0, _DEFAULT_WEIGHT_STD)


def _is_gain(name: str, weights: nn.Parameter, *, module_can_reset: bool) -> bool:
    """Tell whether a parameter seems to be a gain: one factor per channel, or a single factor."""
    has_name_of_gain = re.search("gamma|lambda|scale", name) is not None
    # A hand-written normalisation layer calls its gain "weight", and has no `reset_parameters`.
    may_be_custom_norm = name == "weight" and not module_can_reset
    is_vector_or_number = weights.squeeze().ndim <= 1
    return (has_name_of_gain or may_be_custom_norm) and is_vector_or_number


def _reset_but_keep_buffers(module: nn.Module, reset_parameters: Callable[[], None]) -> None:
    """Let a module reset itself, but keep its buffers, such as a batch norm's statistics."""
    trained_buffers = [buffer.clone() for buffer in module.buffers()]
    reset_parameters()
    for buffer, trained_buffer in zip(module.buffers(), trained_buffers, strict=True):
        buffer.copy_(trained_buffer)


def _window_matrix(length: int) -> Tensor:
    """Return the matrix that takes the weighted mean in each window that fits on an axis."""
    kernel = gaussian_kernel(_WINDOW_SIZE, _WINDOW_SIGMA)
    n_windows = length - _WINDOW_SIZE + 1
    matrix = kernel.new_zeros(n_windows, length)
    for start in range(n_windows):
        matrix[start, start : start + _WINDOW_SIZE] = kernel
    return matrix


def _ssim_of_pair(
    first_map: Tensor, second_map: Tensor, window_matrices: Sequence[Tensor]
) -> Tensor:
    """Return the mean SSIM over all the windows of two maps, each of shape (1, *size)."""
    a = min_max(first_map.cpu().double())
    b = min_max(second_map.cpu().double())
    window_means = along_axes(torch.cat([a, b, a * a, b * b, a * b]), window_matrices)
    mean_a, mean_b, mean_aa, mean_bb, mean_ab = window_means

    # As in scikit-image, the variances are those of a sample, and so are scaled by n / (n - 1).
    n = _WINDOW_SIZE ** len(window_matrices)
    summed_variances = (mean_aa + mean_bb - mean_a**2 - mean_b**2) * n / (n - 1)
    covariance = (mean_ab - mean_a * mean_b) * n / (n - 1)

    luminance = (2 * mean_a * mean_b + _C1) / (mean_a**2 + mean_b**2 + _C1)
    contrast_and_structure = (2 * covariance + _C2) / (summed_variances + _C2)
    return (luminance * contrast_and_structure).mean()
