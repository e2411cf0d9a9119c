"""This module offers `LayerMHE`, which hides parts of a layer's output and not of the input.

The model runs once on the inputs and once on the baselines, and the layer's two outputs are kept.
From then on they are the inputs and the baselines of an ordinary MHE call. Its model is the user's,
with a hook that puts a blend of those outputs in the place of the layer's own.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from captum.attr import LayerAttribution
from torch import Tensor, nn

from captum_common.arguments import DType, Tensors, argument_tuple, as_tuple
from captum_common.axes import Axes, InputAxes
from captum_common.explainer import refuses_call_options
from captum_common.layers.hooks import on_outputs
from captum_common.model_state import models_behind
from captum_common.packing import one_for_each, pack
from captum_common.question import Question
from captum_common.runner import ModelFunction, Runner
from captum_common.score.classes import Output, declared_output

from .explainers import MHE
from .presets import MHECall

# The user's own inputs are only passed on, so any layout with as many axes will do for them.
_PLAIN_LAYOUTS: dict[int, Axes] = {3: "BCT", 4: "BCHW", 5: "BCDHW"}
_NOT_ONCE = (
    "The layer, a {name}, gave {n_runs} tensors in one pass of the model, and must give one. Pass "
    "a layer that the model runs exactly once and that returns a plain tensor, such as "
    "the embeddings of an encoder."
)
_NO_BATCH_AXIS = (
    "The layer's output has the shape {shape} for a batch of {n_rows}. Its first axis must be the "
    "batch: pass a layer that comes before any transposition, or use MHE on the ids."
)
_BAG = (
    "An EmbeddingBag adds its tokens up, so its output cannot tell them apart. Use "
    "MHE(model).attribute(ids, baselines=pad_id), which swaps whole tokens."
)
_INTEGER_OUTPUT = (
    "The layer returns {dtype}, which cannot be blended. Pass the embedding layer that follows it."
)


class LayerMHE(MHE, LayerAttribution):
    """This is MHE on a layer's output, in the place of `LayerIntegratedGradients`.

    A mask blends the layer's output between the baseline's and the input's, a token at a time. So
    a text model gets gradients, which its token ids do not have. The result has the shape of the
    layer's output, and is a list for a list of layers. If it is signed, its sum over the last axis
    is each token's effect. The arguments of `attribute` and `explain` are those of `MHE`, and
    `feature_mask` has the shape of the ids.

    Examples:
        >>> explainer = LayerMHE(model, model.get_input_embeddings(), signed=True)
        >>> token_effects = explainer.attribute(ids, reference_ids).sum(-1)
    """

    display_name = "LayerMHE"

    @refuses_call_options
    def __init__(
        self,
        forward_func: ModelFunction,
        layer: nn.Module | Sequence[nn.Module],
        *,
        output: Output = "auto",
        signed: bool = False,
        input_axes: InputAxes = None,
        dtype: DType = None,
        multiply_by_inputs: bool = False,
    ) -> None:
        """The arguments that are not listed are those of `MHE`.

        Args:
            layer: A layer of the model, or a list of layers of which none feeds another.
            input_axes: The layout of the layer's output, or a tuple with one for each layer. It is
                not needed for (B, T, D) if an input has the shape (B, T).
        """
        self._layers: list[Any] = list(layer) if isinstance(layer, list | tuple) else [layer]
        if not self._layers or not all(isinstance(each, nn.Module) for each in self._layers):
            raise TypeError(f"layer must be a module of the model, or a list of them: {layer!r}.")
        if any(isinstance(each, nn.EmbeddingBag) for each in self._layers):
            raise ValueError(_BAG)
        super().__init__(
            forward_func,
            output,
            signed=signed,
            input_axes=input_axes,
            dtype=dtype,
            multiply_by_inputs=multiply_by_inputs,
        )
        LayerAttribution.__init__(self, forward_func, layer)

    def _in_form_of(self, attribution: Tensors, inputs: Any) -> Any:
        has_list = isinstance(self.layer, list | tuple)
        return list(as_tuple(attribution)) if has_list else attribution

    def _any_question(self, call: MHECall) -> Question:
        """Return the question whose inputs and baselines are the layers' outputs."""
        inputs = as_tuple(call.inputs)
        models = [*models_behind(self.forward_func), *self._layers]
        outputs, baseline_outputs = self._layer_outputs(call, models)
        layouts = one_for_each(self.input_axes, "input_axes", len(outputs))
        axes = tuple(map(partial(_layout_of, inputs=inputs), outputs, layouts))
        arguments = (*inputs, *argument_tuple(call.additional_forward_args))
        return Question(
            _WithLayerOutputs(self.forward_func, self._layers),
            replace(call, baselines=None, additional_forward_args=arguments),
            output=declared_output(self.forward_func) if self.output == "auto" else self.output,
            batch=pack(outputs, baseline_outputs, axes),
            dtype=self.dtype,
            models=models,
            many_masks=True,
            prefers_column=bool(call.signed),
        )

    def _layer_outputs(
        self, call: MHECall, models: Sequence[nn.Module]
    ) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Return every layer's output for the inputs, and then for the baselines."""
        inputs = as_tuple(call.inputs)
        layouts = tuple(_PLAIN_LAYOUTS.get(getattr(tensor, "ndim", 0)) for tensor in inputs)
        batch = pack(inputs, call.baselines, layouts)
        runner = Runner(
            partial(_outputs_of_layers, self.forward_func, self._layers),
            batch.footprint,
            call,
            prepare=batch.for_model,
            dtype=self.dtype,
            models=models,
        )

        def outputs_for(rows: Tensor) -> tuple[Tensor, ...]:
            # Both kinds of row go through passes of the same shape. Where an input equals its
            # baseline, the two outputs are then equal to the last bit.
            chunks = runner.run_in_chunks(rows.__getitem__, batch.examples, lambda each: each.raw)
            return tuple(torch.cat(pieces) for pieces in zip(*chunks, strict=True))

        with runner.borrowing():
            return outputs_for(batch.inputs), outputs_for(batch.baselines)


class _WithLayerOutputs:
    """This wrapper takes an output for each layer, and then the arguments of the user's model."""

    def __init__(self, forward_func: ModelFunction, layers: Sequence[nn.Module]) -> None:
        self._forward_func = forward_func
        self._layers = layers

    def __call__(self, *arguments: Any) -> Any:
        n_layers = len(self._layers)
        # `output.to(own_output)` gives the replacement the type and the device of the original.
        actions = {layer: output.to for layer, output in zip(self._layers, arguments, strict=False)}
        with on_outputs(actions):
            return self._forward_func(*arguments[n_layers:])


def _outputs_of_layers(
    forward_func: ModelFunction, layers: Sequence[nn.Module], *arguments: Any
) -> list[Tensor]:
    """Run the model, and return each layer's output, with a row for each of the model's."""
    runs: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def keep(layer: nn.Module, output: Tensor) -> None:
        # The model may go on to change the tensor in place.
        runs[layer].append(output.clone())

    with on_outputs({layer: partial(keep, layer) for layer in layers}):
        forward_func(*arguments)

    n_rows = len(arguments[0])
    outputs = []
    for layer in layers:
        if len(runs[layer]) != 1:
            raise ValueError(_NOT_ONCE.format(name=type(layer).__name__, n_runs=len(runs[layer])))
        (output,) = runs[layer]
        if not output.is_floating_point():
            raise ValueError(_INTEGER_OUTPUT.format(dtype=output.dtype))
        # All the rows may share one output, as they do for the embedding of the positions.
        if output.ndim < 2 or len(output) not in (1, n_rows):
            raise ValueError(_NO_BATCH_AXIS.format(shape=tuple(output.shape), n_rows=n_rows))
        outputs.append(output.expand(n_rows, *output.shape[1:]))
    return outputs


def _layout_of(output: Tensor, given_layout: Axes, inputs: Sequence[Tensor]) -> Axes:
    """Return the user's layout of a layer's output, or "BTC" if it has a row for each token."""
    has_row_per_token = output.ndim == 3 and any(each.shape == output.shape[:2] for each in inputs)
    return "BTC" if given_layout is None and has_row_per_token else given_layout
