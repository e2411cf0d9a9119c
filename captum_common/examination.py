"""What a few passes show for certain about a model, before any map rests on it.

They show whether an image's answer is its own, whatever shares its pass and however often it is
asked, and whether outputs that nobody has described are logits or probabilities. What they leave
open is refused. All the tensors here are a score's columns, on the host.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .score.classes import LOWEST_LOGIT, Classes, Score, are_distributions
from .seeding import make_generator

# Shares of the range of a model's answers. A GPU picks its kernels by the batch's size, and
# dynamic quantisation its steps by the batch's range, so batch mates may do a little more than
# chance may.
_BY_CHANCE = 2e-3
_BY_BATCH_MATES = 3e-2
_ROUNDING_STEPS = 8
_CONTRASTS = (-1.0, 4.0, -4.0, 32.0)
_SATURATED = 20.0  # as a logit, this is a confidence of 1 - 2e-9
_RANDOM = (
    "The model answers the same input differently from call to call, so a map or a score would "
    "show chance. Switch its randomness off: F.dropout needs training=self.training, and a "
    "sampling layer should return its mean in eval mode. To explain the average of Monte Carlo "
    "dropout, wrap the model so that it seeds its draws alike for every image."
)
_BATCH_MATES = (
    "The model's answer for an image depends on the other images in its batch, as with batch "
    "statistics or dynamic quantisation. To run every image alone, pass internal_batch_size=1 to "
    "attribute, max_examples_per_batch=1 to a metric, or one_at_a_time=True to load_model "
    "(--one-at-a-time)."
)
_UNIT_RANGE = (
    "The model's outputs all lie in [0, 1] and do not add up to 1, so they may be confidences or "
    "something else. Pass output='probabilities' if it ends in a sigmoid, output='value' for a "
    "regression, or output='logits' (for a command, --scores probabilities and so on)."
)
_EMBEDDING = (
    "The model's output looks like an embedding, and not like class scores. Explain "
    "captum_faithful.Similarity(model, references), or pass output='logits' (--scores logits) if "
    "they are logits."
)
_ONE_COLUMN = (
    "The model's one column may be a logit or a measurement. Pass output='logits' for a binary "
    "classifier, or output='value' for a regression (for a command, --scores logits or --scores "
    "value)."
)


class OneRowOnlyError(ValueError):
    """The model fails on a batch, and takes a single image."""


class DoubtfulLogitsError(ValueError):
    """The outputs are no probabilities, but nothing says that they are a classifier's."""


class Answers(NamedTuple):
    """The model's columns for some clean images, and what a second pass made of them."""

    clean: Tensor
    again: Tensor  # of the first few clean images, each beside its baseline
    blank: Tensor  # of those baselines
    rounding: float  # the step of the coarsest number format that they went through

    def agree(self, score: Score) -> bool:
        """Tell whether the two passes differ by no more than rounding."""
        return self._within(score, self.again, _BY_CHANCE)

    def check_steady(self, score: Score, repeated: Tensor) -> None:
        """Refuse passes that disagree, given a repeat of the first, which tells the cause."""
        if not self._within(score, repeated, _BY_CHANCE):
            raise ValueError(_RANDOM)
        if not self._within(score, self.again, _BY_BATCH_MATES):
            raise ValueError(_BATCH_MATES)

    def _within(self, score: Score, other: Tensor, share: float) -> bool:
        compared = [self.clean[: len(other)], other, torch.cat([self.clean, self.blank])]
        if isinstance(score, Classes) and _in_unit_range(self.clean):
            # A saturated probability hides a change that its logarithm shows.
            compared = [(part.abs() + 100 * self.rounding).log() for part in compared]
        before, after, seen = compared
        seen = seen[seen.isfinite() & (seen != LOWEST_LOGIT)]  # which stands for a masked class
        slack = (
            share * (seen.max() - seen.min()) + _ROUNDING_STEPS * self.rounding * seen.abs().max()
        )
        return bool(((after - before).abs() <= slack).all())


def contrasts(image: Tensor, baseline: Tensor) -> Tensor:
    """Return harsh variants of one image, under which a logit leaves [0, 1]."""
    noise = torch.randn(image.shape, generator=make_generator(0)).to(image)
    variants = [baseline + contrast * (image - baseline) for contrast in _CONTRASTS]
    return torch.stack([*variants, baseline + 4 * noise, baseline - 32 * noise]).to(image.dtype)


def settled(score: Classes, answers: Answers, model: Any, probe: Callable[[], Tensor]) -> Classes:
    """Return the score of outputs that nobody has described. `probe` asks about `contrasts`."""
    seen = _own_columns(score, torch.cat([answers.clean, answers.blank]))
    if _in_unit_range(seen):
        shaped = seen.unflatten(1, score.shape)
        if any(are_distributions(shaped, answers.rounding, axis) for axis in (1, -1)):
            return replace(score, probabilities=True, exclusive=len(score.shape) == 1)
        probed = _own_columns(score, probe())
        is_dead = seen.shape[1] > 1 and not (seen.any() or probed.any())  # it has "no signal"
        if _in_unit_range(probed) and not is_dead:
            raise ValueError(_UNIT_RANGE)
    if not hasattr(model, "output_kind"):  # a task's columns are classes
        _check_classifier(_own_columns(score, answers.clean), model)
    return score


def _own_columns(score: Classes, columns: Tensor) -> Tensor:
    """Return what the model itself gave, without the rows that it failed on."""
    own = columns[:, 1:] if score.is_binary else columns
    return own[own.isfinite().all(1)]


def _in_unit_range(scores: Tensor) -> bool:
    return bool(((scores >= 0) & (scores <= 1 + 1e-4)).all())


def _check_classifier(scores: Tensor, model: Any) -> None:
    width = scores.shape[1]
    if width == 1 and scores.abs().max() > _SATURATED:
        raise DoubtfulLogitsError(_ONE_COLUMN)
    has_unit_length = width > 2 and ((scores.norm(dim=1) - 1).abs() < 1e-3).all()
    if has_unit_length or (width > 1 and _is_headless(model, width)):
        raise DoubtfulLogitsError(_EMBEDDING)


def _is_headless(model: Any, width: int) -> bool:
    """Tell whether the head was replaced by `nn.Identity`, and no other layer gives the output."""
    modules = [*model.modules()] if isinstance(model, nn.Module) else [None]
    sizes = (getattr(m, name, None) for m in modules for name in ("num_classes", "out_features"))
    return isinstance(modules[-1], nn.Identity) and width not in sizes
