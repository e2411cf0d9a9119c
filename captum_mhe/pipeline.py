"""One call of an MHE explainer: sample a group of examples at a time, and gather the records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from captum_common.classifier import Classifier
from captum_common.maps import over_channels
from captum_common.seeding import make_generator

from .chains import Trace
from .explanation import MHEExplanation
from .layouts import Grid, Segments
from .scorer import MaskScorer
from .settings import Settings
from .summary import Question, Summary, summarise


@dataclass(frozen=True, kw_only=True)
class Request:
    method: str
    settings: Settings
    cells: Sequence[Grid | Segments]  # one layout for all the examples, or one each
    targets: Sequence[Any]  # each in any of Captum's forms
    seeds: Sequence[int]
    signed: bool
    keep_samples: bool
    show_progress: bool


def explain(model: Classifier, request: Request) -> list[MHEExplanation]:
    """One record for each of the request's targets, all from the same chains."""
    settings = request.settings
    summaries: list[list[Summary]] = [[] for _ in request.targets]
    traces: list[tuple[Trace, ...]] = []
    total = settings.n_samples * len(model.images)
    bar = tqdm(total=total, desc=request.method, unit="query", disable=not request.show_progress)
    with model.session(), bar:
        clean = model.score_clean()
        targets = torch.stack([model.targets(target, clean) for target in request.targets], dim=1)
        confidence = clean.gather(1, targets).sigmoid()
        blank = model.score_baselines().gather(1, targets).sigmoid()
        model.try_channels_last(clean)
        # Classes that do not compete have nothing to do with one another's confidence.
        distance = getattr(settings, "distance", None) or (
            "l4" if model.reader.exclusive else "target"
        )

        for group in _groups(model, request):
            examples = group.tolist()
            cells = request.cells[examples[0] % len(request.cells)]
            generators = [make_generator(request.seeds[example]) for example in examples]
            scorer = MaskScorer(
                model, group, clean[group], targets[group], distance, generators, bar.update
            )
            stages = settings.sample(scorer, cells)
            for member, example in enumerate(examples):
                for column, results in enumerate(summaries):
                    at = example, column
                    known = float(confidence[at]), float(blank[at])
                    question = Question(example, member, int(targets[at]), column, *known)
                    results.append(summarise(model, settings, stages, question))
                if request.keep_samples:
                    traces.append(tuple(stage.trace.of(member) for stage in stages))
            bar.update(settings.n_samples * (examples[-1] + 1) - bar.n)

    columns = zip(summaries, targets.T, confidence.T, blank.T, strict=True)
    return [_record(model, request, *column, tuple(traces)) for column in columns]


def _groups(model: Classifier, request: Request) -> Sequence[Tensor]:
    """As many examples as fill a forward pass with one step of their chains."""
    per_step = request.settings.n_chains * request.settings.n_proposals
    size = max(model.batch_size // per_step, 1) if len(request.cells) == 1 else 1
    return model.examples.split(size)


def _record(
    model: Classifier,
    request: Request,
    summaries: Sequence[Summary],
    target: Tensor,
    confidence: Tensor,
    baseline_confidence: Tensor,
    traces: tuple[tuple[Trace, ...], ...],
) -> MHEExplanation:
    images, device = model.images, model.images.device

    def gather(values: Sequence[Any]) -> Tensor:
        if isinstance(values[0], Tensor):
            return torch.cat([over_channels(value, images[:1]) for value in values])
        return torch.tensor(values, dtype=model.dtype, device=device)

    fields = dict(zip(Summary._fields, map(gather, zip(*summaries, strict=True)), strict=True))
    return MHEExplanation(
        **fields,
        attribution=fields["signed" if request.signed else "mask"],
        explained_input=model.masked(fields["mask"], model.examples).to(images.dtype),
        area=fields["mask"].flatten(1).mean(1),
        target=target.to(device),
        confidence=gather(confidence.tolist()),
        baseline_confidence=gather(baseline_confidence.tolist()),
        n_queries=model.n_queries.to(device),
        samples=traces if request.keep_samples else None,
        method=request.method,
        inputs=images,
    )
