"""The bases of the methods that look inside a model.

Gradients, or an error that says why there are none.

Models that drop their activations, to compute them again in the backward pass.

That second computation would see neither our hooks nor the noise that they added.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch
from captum.attr import LayerAttribution
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from tqdm.auto import tqdm

from ..arguments import Call, DType, check_dtype, single
from ..batch import Axes, baseline_batch, check_axes, image_batch, in_users_layout
from ..checks import check_choice, check_flag, check_model
from ..explainer import DropIn, ignore_multiply_by_inputs
from ..maps import is_constant, min_max, over_channels, per_map, resize
from ..model_state import models_behind
from ..question import Question
from ..score.classes import Output, check_output
from ..storage import structure_of
from ..warnings import IgnoredArgumentWarning, NoSignalWarning, warn
from .placement import Anatomy, Placement, UnsupportedModelError
from .tokens import TokenHints
from .tracing import named_modules, probe_images


def gradients_of(score: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Zero for a tensor that the score does not depend on."""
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


_MARK = "captum-faithful is looking for activation checkpoints"


def uses_checkpoints(run: Callable[[], Any]) -> bool:
    """`torch.utils.checkpoint` works through hooks on saved tensors, so forbid those and see."""
    try:
        with torch.enable_grad(), disable_saved_tensors_hooks(_MARK):
            run()
    except RuntimeError as error:
        if _MARK not in str(error):
            raise
        return True
    return False


class ActivationsKept(TorchFunctionMode):
    """The innermost hooks win, so a checkpoint gets nothing to drop, and never recomputes."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        with saved_tensors_hooks(Tensor.detach, lambda kept: kept):
            return func(*args, **(kwargs or {}))


def keeping_activations(function: Callable[..., Any]) -> Callable[..., Any]:
    def kept(*arguments: Any) -> Any:
        with ActivationsKept():
            return function(*arguments)

    return kept


Resolution = Literal["input", "layer"]
RESOLUTIONS = ("input", "layer")
Plan = TypeVar("Plan")


class LayerExplainer(DropIn, LayerAttribution, Generic[Plan]):
    """Finds the network, borrows it for gradients, and plans its work once per input shape."""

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
        """The arguments are those of `CoIBA`."""
        super().__init__(forward_func, None)
        ignore_multiply_by_inputs(self.get_name(), multiply_by_inputs)
        self.output = check_output(output)
        self.input_axes = check_axes(input_axes)
        self.dtype = check_dtype(dtype)
        self._model = check_model(model)
        self._hints = TokenHints(grid_size, n_prefix_tokens, axes)
        self._placement = Placement()
        self._plans: dict[torch.Size, Plan] = {}
        self._examined: dict[tuple[torch.Size, Output], Output] = {}  # by what was asked for
        self._structure: list[nn.Module] = []  # for which the plans were made
        self._checkpoints = False

    def _plan(self, anatomy: Anatomy, question: Question) -> Plan:
        """Find what the method needs in the model."""
        raise NotImplementedError

    def _models(self) -> list[nn.Module]:
        models = models_behind(self.forward_func) if self._model is None else [self._model]
        return models + [e for e in self._placement.entries() if isinstance(e, nn.Module)]

    def _prepare(self, images: Tensor) -> None:
        """Do now what only the first call on such images would."""
        with self._borrowing(Call(images)):
            pass

    @contextmanager
    def _borrowing(self, call: Call) -> Iterator[tuple[Question, Plan]]:
        name = self.get_name()
        images = image_batch(call.inputs, self.input_axes)
        models = self._models()
        self._check_baselines(call, images)
        if images.ndim != 4:
            raise ValueError(
                f"{name} takes images (B, C, H, W), not shape {tuple(images.shape)}. "
                "MHE explains volumes, clips and signals."
            )
        if not models:
            raise ValueError(
                "forward_func is not a module, and none was found behind it. Pass the network as "
                "model=; or, to CoIBA, IBA or a CAM, the modules to hook as layer=."
            )
        function, shape = self.forward_func, images.shape[1:]
        if isinstance(function, nn.DataParallel):  # its replicas would each see a part
            function = function.module
        if self._structure != (structure := structure_of(models)):
            self._structure = structure
            self._plans = {}
            self._examined = {}
        examined = shape, self.output
        with Question(
            function,
            replace(call, baselines=None),
            output=self._examined.get(examined, self.output),
            input_axes=self.input_axes,
            dtype=self.dtype,
            models=models,
            gradients=True,
        ) as question:
            if examined not in self._examined:  # once, and before any hook is in place
                question.part(slice(0, 1)).clean_columns()
                self._examined[examined] = question.interpreter.settled_output
            try:
                if shape not in self._plans:
                    anatomy = Anatomy(
                        question.runner.run_other, named_modules(models), shape, self._hints
                    )
                    probe = partial(question.runner.run_other, probe_images(shape)[:1])
                    self._checkpoints = uses_checkpoints(probe)
                    self._plans[shape] = self._plan(anatomy, question)
                if self._checkpoints:
                    question.runner.forward_func = keeping_activations(function)
                yield question, self._plans[shape]
            except UnsupportedModelError as error:
                raise ValueError(
                    f"{name} has no rule for {_architecture(models)}: {error}. "
                    "CoIBA and MHE can explain it."
                ) from None

    def _check_baselines(self, call: Call, images: Tensor) -> None:
        """Captum's layer methods take the target in the place where ours take the baselines."""
        if call.baselines is None:
            return
        if not baseline_batch(call.baselines, images, self.input_axes).any():
            return
        are_whole = not torch.as_tensor(single(call.baselines, "baselines")).is_floating_point()
        if call.target is None and are_whole:
            raise ValueError(
                f"The second argument is baselines, which {self.get_name()} does not use. If you "
                "meant the class, pass it as target=."
            )
        warn(IgnoredArgumentWarning(f"{self.get_name()} ignores baselines."))


class ImageByImage(LayerExplainer[Plan]):
    """For a method that is a function from a batch of one image to a map, (h, w)."""

    _NO_SIGNAL: ClassVar[NoSignalWarning] = NoSignalWarning(
        "There is no signal: nothing in the patches speaks for the target, so the map is zero. "
        "Check that the model reads its input, or try another class."
    )

    def _attribute(
        self,
        one_map: Callable[[Question, Plan], Tensor],
        call: Call,
        *,
        normalize: bool,
        resolution: Resolution = "input",
    ) -> Tensor:
        """Return the maps of a batch, in the layout of its inputs."""
        check_choice("resolution", resolution, RESOLUTIONS)
        check_flag("normalize", normalize)
        with self._borrowing(call) as (question, plan):
            measure_values(question)
            each = tqdm(
                question.parts(1),
                self.get_name(),
                unit="image",
                disable=not call.show_progress,
            )
            maps = torch.stack([one_map(one, plan) for one in each])
            question.interpreter.check_arguments(question.runner, question.batch, 1)
            flat = is_constant(maps)
            question.note(self._NO_SIGNAL, flat)
        maps = maps.detach().to(question.batch.dtype).masked_fill(per_map(flat, maps), 0)[:, None]
        if resolution == "input":
            maps = resize(maps, question.batch.inputs.shape[2:])
        maps = min_max(maps) if normalize else maps
        maps = over_channels(maps, question.batch.inputs) if resolution == "input" else maps
        return in_users_layout(maps, question.batch.axes)


def measure_values(question: Question) -> None:
    """Find the span of a value now, so that its queries do not run under a method's hooks."""
    if question.reads_values:
        question.read_clean()


def _architecture(models: Sequence[nn.Module]) -> str:
    """The class of the largest network, without the wrappers round it."""
    module = max(models, key=lambda model: len(list(model.modules())))
    while len(children := list(module.children())) == 1:
        module = children[0]
    return type(module).__name__
