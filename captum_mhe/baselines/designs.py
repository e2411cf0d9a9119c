"""Scoring a fixed design of masks, one example at a time: what RISE and Sobol share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from captum_common.classifier import Classifier

from ..no_signal import NO_SIGNAL, is_flat

Score = Callable[[Tensor], Tensor]  # one chunk of masks, (n, 1, ...), -> (n,)


def map_each(
    model: Classifier,
    target: Any,
    estimate: Callable[[int, Score], Tensor],
    progress: "tqdm[Any]",
    *,
    raw_scores: bool = False,
) -> Tensor:
    """The examples' maps, (B, 1, ...), from `estimate(example, score)`.

    `score` gives the target's log-odds under masks, or with `raw_scores` what the model returned.
    """

    def score(example: int, column: int, seen: list[float], masks: Tensor) -> Tensor:
        examples = torch.full((len(masks),), example)
        raw = model.run(model.masked(masks, examples), examples)
        read = model.reader.scores if raw_scores else model.reader.log_odds
        values = read(raw, len(masks))[:, column].cpu().double()
        seen.extend(values.tolist())
        progress.update(len(masks))
        return values

    maps = []
    with model.session(), progress:
        clean = model.score_clean()
        targets = model.targets(target, clean)
        model.try_channels_last(clean)
        for example, column in enumerate(targets.tolist()):
            seen: list[float] = []
            maps.append(estimate(example, partial(score, example, column, seen)))
            if is_flat(torch.tensor(seen, dtype=torch.float64)):
                model.notices.add(NO_SIGNAL, example)
                maps[-1].zero_()
    return torch.cat(maps).to(model.images.device, model.dtype)
