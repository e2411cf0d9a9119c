"""The constructor that all the black-box explainers share."""

from collections.abc import Callable
from typing import Any

from captum.attr import PerturbationAttribution

from captum_common.arguments import Axes, Call, check_axes
from captum_common.explainer import DropIn, ignore_multiply_by_inputs
from captum_common.model_state import models_behind
from captum_common.precision import DType, check_dtype
from captum_common.question import Question
from captum_common.score.classes import Output, check_output

from .sampling import Run


class BlackBoxExplainer(DropIn, PerturbationAttribution):
    def __init__(
        self,
        forward_func: Callable[..., Any],
        output: Output = "auto",
        *,
        input_axes: Axes = None,
        dtype: DType = None,
        multiply_by_inputs: bool = False,
    ) -> None:
        """
        Args:
            forward_func: The model, or any function from a batch to class scores. It may return
                a tensor, a numpy array, a Hugging Face output, or a dict with "logits".
            output: What the scores are: "logits", "probabilities", "sigmoid" (binary or
                multi-label logits), or a function from the output to confidences. "auto" tells
                logits from a softmax, and refuses the rest. One column stands for the two classes
                (1 - p, p). "value" is any real number, such as an age, and "similarity" one that
                should be high. A module may say which, in an attribute `output_kind`.
            input_axes: The inputs' layout, such as "BHWC", "BTCHW" or "BCT". The maps come back
                in it. None is channels-first images or volumes.
            dtype: `torch.bfloat16` or `torch.float16` runs the model under autocast.
            multiply_by_inputs: Taken as IntegratedGradients takes it, and ignored.
        """
        if not callable(forward_func):
            remedy = " Pass its .module." if hasattr(forward_func, "module") else ""
            raise TypeError(f"forward_func must be callable, not {forward_func!r}.{remedy}")
        super().__init__(forward_func)
        ignore_multiply_by_inputs(self.get_name(), multiply_by_inputs)
        self.output = check_output(output, models_behind(forward_func))
        self.input_axes = check_axes(input_axes)
        self.dtype = check_dtype(dtype)

    def _question(self, call: Call) -> Question:
        return Question(
            self.forward_func,
            call,
            output=self.output,
            input_axes=self.input_axes,
            dtype=self.dtype,
            samples=True,
        )

    def _run(self, call: Call, budget: int) -> Run:
        return Run(self.get_name(), budget, call.seed, call.show_progress)
