"""The model, images and maps that a model-based metric judges."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from captum_common.arguments import image_batch, rows_per_pass
from captum_common.attributions import summed_map
from captum_common.checks import check_integer
from captum_common.classifier import Classifier
from captum_common.outputs import Output

# (each row's example, each row's variant) -> one tensor per row
Variants = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Subject:
    classifier: Classifier
    maps: Tensor  # (B, 1, ...), signed and unscaled
    targets: Tensor  # (B,)
    log_odds: Tensor  # (B,), of the targets on the clean images

    @property
    def confidence(self) -> Tensor:
        return self.log_odds.sigmoid()

    def score_variants(self, n_variants: int, make_images: Variants) -> Iterator[Tensor]:
        """Chunks of log-odds, (rows, classes), for every variant of every example in turn."""
        examples = self.classifier.examples.repeat_interleave(n_variants)
        variants = torch.arange(n_variants).repeat(len(self.targets))
        return self.classifier.score(lambda r: make_images(examples[r], variants[r]), examples)

    def target_log_odds(self, n_variants: int, make_images: Variants) -> Tensor:
        """(B, n_variants)."""
        columns = self.targets.repeat_interleave(n_variants)[:, None]
        result = torch.empty(len(columns), dtype=torch.float64)
        chunks = self.score_variants(n_variants, make_images)
        size = self.classifier.batch_size
        for out, wanted, chunk in zip(result.split(size), columns.split(size), chunks, strict=True):
            out.copy_(chunk.gather(1, wanted)[:, 0])
        return result.view(len(self.targets), n_variants)

    def log_odds_under(self, n_variants: int, make_masks: Variants) -> Tensor:
        """(B, n_variants): the target's log-odds under each mask."""
        masked = self.classifier.masked
        return self.target_log_odds(n_variants, lambda e, v: masked(make_masks(e, v), e))


@contextmanager
def judging(
    forward_func: Callable[..., Any],
    inputs: Any,
    attributions: Any,
    baselines: Any,
    additional_forward_args: Any,
    target: Any,
    output: Output,
    max_examples_per_batch: int | None,
) -> Iterator[Subject]:
    """Check a metric's leading arguments, borrow the model, and score the clean images."""
    images = image_batch(inputs)
    maps = summed_map(attributions, len(images), images.shape[2:])
    maps = maps.to(images.device, torch.float32 if images.is_mps else maps.dtype)
    if max_examples_per_batch is not None:
        check_integer("max_examples_per_batch", max_examples_per_batch)
    classifier = Classifier(
        forward_func,
        images,
        baselines=baselines,
        additional_forward_args=additional_forward_args,
        output=output,
        batch_size=rows_per_pass(images, max_examples_per_batch),
    )
    with classifier.session():
        clean = classifier.score_clean()
        targets = classifier.targets(target, clean)
        yield Subject(classifier, maps, targets, clean.gather(1, targets[:, None])[:, 0])
