"""This module holds the base classes of the methods that work on a model's layers.

`LayerExplainer` finds the network, borrows it, and keeps a plan for each shape of input. To borrow
a model is to put it in eval mode and freeze its weights for one call (see `model_state.py`). A plan
is whatever a method needs to know of the model, such as the layers to hook.
`ImageByImage` adds the loop and the post-processing for methods that explain one image at a time.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

import torch
from captum.attr import LayerAttribution
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from tqdm.auto import tqdm

from ..arguments import RESOLUTIONS, Call, DType, Resolution, check_dtype, single
from ..axes import Axes, check_axes
from ..batch import Batch, baseline_batch, image_batch
from ..checks import check_choice, check_flag, check_model
from ..explainer import DropIn, ignore_multiply_by_inputs, refuses_call_options
from ..maps import is_constant, min_max, over_channels, per_map
from ..model_state import models_behind
from ..question import Question
from ..runner import ModelFunction, Pass
from ..score.classes import Output, check_output
from ..storage import all_modules_of
from ..warnings import IgnoredArgumentWarning, NoSignalWarning, warn
from .anatomy import Anatomy
from .frames import Frame
from .hooks import skipping_bystanders
from .placement import Placement, UnsupportedModelError
from .tokens import TokenHints
from .tracing import count_modules, named_modules

Plan = TypeVar("Plan")

# `_study_model` has torch raise an error with this text, to tell it from the model's errors.
_CHECKPOINT_MARKER = "captum-faithful is looking for activation checkpoints"


class LayerExplainer(DropIn, LayerAttribution, Generic[Plan]):
    """This is the base class of the methods that hook a model's layers.

    A subclass implements `_plan`, and does its work inside `with self._borrowing(call)`.
    """

    @refuses_call_options
    def __init__(
        self,
        forward_func: Callable[..., Any],
        *,
        output: Output = "auto",
        model: nn.Module | None = None,
        grid_size: tuple[int, int] | None = None,
        n_prefix_tokens: int | None = None,
        axes: str | None = None,
        input_axes: Axes = None,
        dtype: DType = None,
        multiply_by_inputs: bool = False,
    ) -> None:
        """Create the explainer. The arguments are those of `CoIBA`."""
        super().__init__(forward_func, None)
        ignore_multiply_by_inputs(self.get_name(), multiply_by_inputs)
        self.output = check_output(output)
        self.input_axes = check_axes(input_axes)
        self.dtype = check_dtype(dtype)
        self._model = check_model(model)
        self._hints = TokenHints(grid_size, n_prefix_tokens, axes)
        self._placement = Placement()

        # The rest is learnt from the model, and holds for as long as it consists of these modules.
        self._structure: list[nn.Module] = []
        self._plans: dict[torch.Size, Plan] = {}
        # This maps an image's shape and the `output` option to the kind of output that was found,
        # such as "logits" for "auto".
        self._settled_outputs: dict[tuple[torch.Size, Output], Output] = {}
        self._model_uses_checkpoints = False
        self._image_turns: dict[torch.Size, Mapping[nn.Module, int]] = {}

    def _plan(self, anatomy: Anatomy, question: Question) -> Plan:
        """Find what the method needs in the model. This runs once for each shape of input."""
        raise NotImplementedError

    def _models(self) -> list[nn.Module]:
        """Return the network, followed by any layers that the user has given as modules."""
        networks = models_behind(self.forward_func) if self._model is None else [self._model]
        layers = [layer for layer in self._placement.named_layers if isinstance(layer, nn.Module)]
        return networks + layers

    def _prepare(self, images: Tensor) -> None:
        """Do in advance the work that only the first call on images of this shape would do."""
        with self._borrowing(Call(images)):
            pass

    @contextmanager
    def _borrowing(self, call: Call) -> Iterator[tuple[Question, Plan]]:
        """Borrow the model for one call, and yield the call's question and the plan for it."""
        images = image_batch(call.inputs, self.input_axes)
        models = self._models()
        self._check_baselines(call, images)
        self._check_explainable(images, models)
        self._forget_if_changed(models)

        forward_func = self.forward_func
        if isinstance(forward_func, nn.DataParallel):
            # Each of its replicas would show our hooks only a part of the batch.
            forward_func = forward_func.module

        image_shape = images.shape[1:]
        output_key = (image_shape, self.output)
        with Question(
            forward_func,
            replace(call, baselines=None),
            output=self._settled_outputs.get(output_key, self.output),
            input_axes=self.input_axes,
            dtype=self.dtype,
            models=models,
            gradients=True,
        ) as question:
            if output_key not in self._settled_outputs:
                # The meaning of the output is examined on one image, before any hook alters it.
                question.part(slice(0, 1)).clean_columns()
                self._settled_outputs[output_key] = question.interpreter.settled_output
            try:
                anatomy = None
                if image_shape not in self._plans:
                    anatomy = self._study_model(question, models, image_shape)
                forward_func = skipping_bystanders(forward_func, self._image_turns[image_shape])
                if self._model_uses_checkpoints:
                    forward_func = _keeping_activations(forward_func)
                question.runner.forward_func = forward_func
                if anatomy is not None:
                    self._plans[image_shape] = self._plan(anatomy, question)
                yield question, self._plans[image_shape]
            except UnsupportedModelError as error:
                raise ValueError(
                    f"{self.get_name()} has no rule for {_architecture_name(models)}: {error}. "
                    "CoIBA and MHE can explain it."
                ) from None

    def _forget_if_changed(self, models: Sequence[nn.Module]) -> None:
        """Forget what was learnt of the model, if a module was added, removed or exchanged."""
        structure = all_modules_of(models)
        if structure != self._structure:
            self._structure = structure
            self._plans = {}
            self._settled_outputs = {}

    def _study_model(
        self, question: Question, models: Sequence[nn.Module], image_shape: torch.Size
    ) -> Anatomy:
        """Trace the model on images of this shape, and note what its later passes need.

        `torch.utils.checkpoint` sets hooks on the tensors that autograd saves. So the model is
        first traced with such hooks forbidden, and it uses checkpoints if that fails.
        """
        run = partial(columns_for, question)
        make_anatomy = partial(Anatomy, run, named_modules(models), image_shape, self._hints)
        try:
            with torch.enable_grad(), disable_saved_tensors_hooks(_CHECKPOINT_MARKER):
                anatomy = make_anatomy()
            self._model_uses_checkpoints = False
        except RuntimeError as error:
            if _CHECKPOINT_MARKER not in str(error):
                raise
            anatomy = make_anatomy()
            self._model_uses_checkpoints = True
        self._image_turns[image_shape] = anatomy.image_turns
        return anatomy

    def _check_explainable(self, images: Tensor, models: Sequence[nn.Module]) -> None:
        """Refuse inputs that are not images, and a function behind which no network was found."""
        if images.ndim != 4:
            raise ValueError(
                f"{self.get_name()} takes images (B, C, H, W), not shape {tuple(images.shape)}. "
                "MHE explains volumes, clips and signals."
            )
        if not models:
            raise ValueError(
                "forward_func is not a module, and none was found behind it. Pass the network as "
                "model=; or, to CoIBA, IBA or a CAM, the modules to hook as layer=."
            )

    def _check_baselines(self, call: Call, images: Tensor) -> None:
        """Warn that non-zero baselines are ignored, or refuse them if they look like a class.

        The second argument is the target in Captum's `LayerGradCam`, but the baselines in ours.
        """
        if call.baselines is None:
            return
        if not baseline_batch(call.baselines, images, self.input_axes).any():
            return
        baselines = torch.as_tensor(single(call.baselines, "baselines"))
        if call.target is None and not baselines.is_floating_point():
            raise ValueError(
                f"The second argument is baselines, which {self.get_name()} does not use. If you "
                "meant the class, pass it as target=."
            )
        warn(IgnoredArgumentWarning(f"{self.get_name()} ignores baselines."))


class ImageByImage(LayerExplainer[Plan]):
    """This is the base class of the methods that make the map of one image at a time."""

    _NO_SIGNAL: ClassVar[NoSignalWarning] = NoSignalWarning(
        "There is no signal: nothing in the patches speaks for the target, so the map is zero. "
        "Check that the model reads its input, or try another class."
    )

    def _frame(self, plan: Plan) -> Frame:
        """Return the part of the image that the method's maps cover."""
        raise NotImplementedError

    def _attribute(
        self,
        make_map: Callable[[Question, Plan], Tensor],
        call: Call,
        *,
        normalize: bool,
        resolution: Resolution = "input",
    ) -> Tensor:
        """Return the maps of a batch, in the layout of its inputs. A constant map becomes zero.

        Args:
            make_map: The method itself. It takes a question about one image, and returns (h, w).
            call: The user's arguments.
            normalize: Whether to scale each map to [0, 1].
            resolution: Whether the maps get the shape of the inputs, or stay on the layer's grid.
        """
        check_choice("resolution", resolution, RESOLUTIONS)
        check_flag("normalize", normalize)
        with self._borrowing(call) as (question, plan):
            measure_value_span(question)
            parts = tqdm(
                question.parts(1), self.get_name(), unit="image", disable=not call.show_progress
            )
            maps = torch.stack([make_map(part, plan) for part in parts])
            batch = question.batch
            question.interpreter.check_arguments(question.runner, batch, n_rows=1)
            has_no_signal = is_constant(maps)
            question.note(self._NO_SIGNAL, has_no_signal)
        maps = maps.detach().to(batch.dtype).masked_fill(per_map(has_no_signal, maps), 0)
        return _as_attribution(maps, self._frame(plan), batch, normalize, resolution)


def columns_for(question: Question, images: Tensor) -> Tensor:
    """Return the outputs that could be explained, unchecked, for images from outside the batch."""
    examples = torch.zeros(len(images), dtype=torch.long)
    return question.interpreter.unchecked_columns(Pass(question.runner.run_other(images), examples))


def measure_value_span(question: Question) -> None:
    """Measure the span of the explained value, if it is a real number and not a confidence.

    The span is the range that the value covers under a few fixed masks, and serves as its scale.
    Measuring it takes extra passes, so call this before the method's hooks are in place.
    """
    if question.reads_values:
        question.read_clean()


def gradients_of(score: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the gradient of a scalar with respect to each tensor, or say why there is none.

    The gradient is zero for a tensor that the scalar does not depend on.
    """
    if not score.requires_grad or not all(tensor.requires_grad for tensor in tensors):
        raise ValueError(
            "No gradient flows from the model's output to its layers. Remove any no_grad, detach "
            "or conversion to numpy from the forward function, and give its checkpoints "
            "use_reentrant=False. Or use MHE, which needs no gradient."
        )
    gradients = torch.autograd.grad(score, tensors, materialize_grads=True)
    if not all(gradient.isfinite().all() for gradient in gradients):
        raise ValueError("The model's gradients are NaN or infinite. Try it in float32.")
    return gradients


def _as_attribution(
    maps: Tensor, frame: Frame, batch: Batch, normalize: bool, resolution: Resolution
) -> Tensor:
    """Bring maps of shape (B, h, w) into the form that the user has asked for."""
    place = partial(frame.on_pixels, size=batch.size) if resolution == "input" else frame.on_cells
    is_seen = place(torch.ones_like(maps[:, None])) > 0
    maps = place(maps[:, None])
    if normalize:
        # What the model never sees must stay at zero, even if the map has negative values.
        maps = min_max(maps) * is_seen
    if resolution == "input":
        maps = over_channels(maps, batch.inputs)
    return batch.in_users_layout(maps)


def _architecture_name(models: Sequence[nn.Module]) -> str:
    """Return the class name of the largest network. A module with one child is only a wrapper."""
    network = max(models, key=count_modules)
    while len(list(network.children())) == 1:
        (network,) = network.children()
    return type(network).__name__


def _keeping_activations(function: ModelFunction) -> ModelFunction:
    """Return a wrapper for the runner to call, in which the function's checkpoints do nothing.

    A checkpoint drops its activations, and computes them again in the backward pass. That second
    computation would see neither our hooks nor the noise that they added.
    """

    def forward(*arguments: Any) -> Any:
        with _ActivationsKept():
            return function(*arguments)

    return forward


class _ActivationsKept(TorchFunctionMode):
    """This mode makes autograd keep every tensor that it saves, even inside a checkpoint.

    A checkpoint drops tensors through `saved_tensors_hooks`, of which only the innermost pair
    applies. This mode sets its own pair round every operation, so the checkpoint's is never called.
    """

    def __torch_function__(
        self, func: Callable[..., Any], _types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        with saved_tensors_hooks(pack_hook=Tensor.detach, unpack_hook=lambda tensor: tensor):
            return func(*args, **(kwargs or {}))
