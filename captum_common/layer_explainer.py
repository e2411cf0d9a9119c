"""The base of the methods that look inside a model, an image at a time, without calibration."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch
from captum.attr import LayerAttribution
from torch import Tensor, nn
from tqdm.auto import tqdm

from .anatomy import Anatomy, NoRuleError
from .arguments import Baselines, Inputs, baseline_batch, image_batch, like_inputs
from .checks import check_choice, check_flag, check_model
from .classifier import Classifier
from .example import Example
from .explainer import DropIn
from .gradients import borrowed_for_gradients
from .maps import is_constant, min_max, over_channels, per_map, resize
from .model_state import models_behind
from .notices import warn
from .outputs import Output, check_output
from .tokens import TokenHints
from .tracing import named_modules, trace

Resolution = Literal["input", "layer"]
Place = TypeVar("Place")


class LayerExplainer(DropIn, LayerAttribution, Generic[Place]):
    _NO_SIGNAL: ClassVar[str] = (
        "There is no signal: nothing in the patches speaks for the target, so the map is zero. "
        "Check that the model reads its input, or try another class."
    )

    def __init__(
        self,
        forward_func: Callable[..., Any],
        *,
        output: Output = "auto",
        model: nn.Module | None = None,
        grid_size: tuple[int, int] | None = None,
        n_prefix_tokens: int | None = None,
        axes: str | None = None,
    ) -> None:
        """The arguments are those of `CoIBA`."""
        super().__init__(forward_func, None)
        self.output = check_output(output)
        self._model = check_model(model)
        self._hints = TokenHints(grid_size, n_prefix_tokens, axes)
        self._places: dict[torch.Size, Place] = {}

    def _place(self, anatomy: Anatomy) -> Place:
        """Find what the method needs in the model. This is done once per input shape."""
        raise NotImplementedError

    def _models(self) -> list[nn.Module]:
        return models_behind(self.forward_func) if self._model is None else [self._model]

    def _attribute(
        self,
        one_map: Callable[[Example, Place], Tensor],
        inputs: Inputs,
        baselines: Baselines,
        target: Any,
        additional_forward_args: Any,
        internal_batch_size: int | None,
        resolution: str,
        show_progress: bool,
        normalize: bool,
    ) -> Inputs:
        check_choice("resolution", resolution, ("input", "layer"))
        check_flag("normalize", normalize)
        name, images = self.get_name(), image_batch(inputs)
        if baseline_batch(baselines, images).any():
            warn(f"{name} ignores baselines. If you meant the class, pass it as target=.")
        with self._borrowing(images, additional_forward_args, internal_batch_size) as (
            model,
            place,
        ):
            indices = tqdm(range(len(images)), name, unit="image", disable=not show_progress)
            maps = torch.stack([one_map(Example(model, i, target), place) for i in indices])
            model.check_arguments(1)
            flat = is_constant(maps)
            for example in flat.nonzero()[:, 0].tolist():
                model.notices.add(self._NO_SIGNAL, example)
        maps = maps.detach().to(model.dtype).masked_fill(per_map(flat, maps), 0)[:, None]
        if resolution == "input":
            maps = resize(maps, images.shape[2:])
        maps = min_max(maps) if normalize else maps
        return like_inputs(over_channels(maps, images) if resolution == "input" else maps, inputs)

    def _prepare(self, images: Tensor) -> None:
        """Do now what only the first call on such images would: trace the model."""
        with self._borrowing(images, None, None):
            pass

    @contextmanager
    def _borrowing(
        self, images: Tensor, additional_forward_args: Any, internal_batch_size: int | None
    ) -> Iterator[tuple[Classifier, Place]]:
        name, shape = self.get_name(), images.shape[1:]
        borrowing = (images, additional_forward_args, self.output, internal_batch_size)
        with borrowed_for_gradients(name, self.forward_func, self._models(), *borrowing) as model:
            try:
                if shape not in self._places:
                    names = named_modules(model.models)
                    calls = trace(model.run_other, names, shape)
                    self._places[shape] = self._place(Anatomy(calls, names, shape[1:], self._hints))
                yield model, self._places[shape]
            except NoRuleError as error:
                raise ValueError(
                    f"{name} has no rule for {_architecture(model.models)}: {error}. "
                    "CoIBA and MHE can explain it."
                ) from None


def _architecture(models: Sequence[nn.Module]) -> str:
    """The class of the largest network, without the wrappers round it."""
    module = max(models, key=lambda model: len(list(model.modules())))
    while len(children := list(module.children())) == 1:
        module = children[0]
    return type(module).__name__
