"""The parameter randomisation test (Adebayo et al., NeurIPS 2018): does a map need the weights?"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from captum_common.arguments import arguments_for
from captum_common.checks import check_choice, check_integer
from captum_common.forward import Forward
from captum_common.layout import Axes, as_given
from captum_common.maps import summed_like
from captum_common.model_state import put_in_eval_mode
from captum_common.scores import Output
from captum_common.seeding import seeded_globally

from ._maps import nan_where_constant
from ._randomisation import find_stages, randomise
from ._ssim import ssim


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
    with _forward(model, inputs, additional_forward_args, target, output, input_axes) as forward:
        forward.read_clean()
        stages = find_stages(model, forward, layers)
    images, arguments, targets = forward.images, forward.arguments, forward.targets.tolist()
    with torch.inference_mode(False):
        spare = copy.deepcopy(model)
    put_in_eval_mode(spare)

    def maps() -> Tensor:
        explainer, found = make_explainer(spare), []
        for example, column in zip(forward.examples.split(1), targets, strict=True):
            own = [column] if forward.score.is_binary else column  # a bare 0 would be ambiguous
            given: dict[str, Any] = {**(options or {}), "target": own}
            if arguments:
                given["additional_forward_args"] = (
                    *arguments_for(arguments, example, len(images)),
                )
            image = as_given(images[example], forward.axes)
            with seeded_globally(seed):
                attribution = explainer.attribute(image.requires_grad_(), **given)
            found.append(summed_like(attribution, images[:1], forward.axes))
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
    with _forward(model, inputs, additional_forward_args, None, "auto", input_axes) as forward:
        return [stage.name for stage in find_stages(model, forward, None)]


def _refuse_the_original(*_: Any) -> None:
    raise ValueError(
        "The explainer ran your model, and not the copy that is randomised. Build it from the "
        "argument: lambda copy: Saliency(copy)."
    )


def _forward(
    model: nn.Module, inputs: Any, arguments: Any, target: Any, output: Output, axes: Axes
) -> Forward:
    if not isinstance(model, nn.Module):
        raise TypeError("The sanity check copies the model, so it must be a torch.nn.Module.")
    return Forward(model, inputs, None, arguments, target, output=output, input_axes=axes)
