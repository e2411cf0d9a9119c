"""Forward passes through the bottlenecks, for one group of examples."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from captum_common.classifier import Classifier
from captum_common.hooks import on_outputs
from captum_common.seeding import make_generator

from .bottleneck import add_noise, gate_on, information, standardise
from .plan import Plan
from .replay import Replay
from .settings import Settings
from .statistics import LayerStatistics


class NoisyPasses:
    """Runs the clean images once, and then any number of noisy copies of them.

    A row is one noise sample of one example. Each row has a generator of its own, so its noise
    depends neither on its batch mates nor on the chunk size.
    """

    def __init__(
        self,
        model: Classifier,
        plan: Plan,
        layers: Sequence[LayerStatistics],
        settings: Settings,
        *,
        examples: Tensor,
        target: Any,
        seeds: Sequence[int],
    ) -> None:
        self._model, self._plan, self._layers = model, plan, layers
        self._examples, self._settings = examples, settings
        self.grid = plan.sites[0].grid
        # IBA's treatment of CNNs: a smoothed gate, and no noise on units that are always off.
        self.convolutional = settings.PER_CHANNEL and self.grid.axes == "BDHW"
        self.n_bounded = len(plan.sites) if settings.bounds_all_layers else 1
        self._replay = Replay(plan.skippable)

        seen: list[Tensor] = []
        watch = {plan.sites[0].module: lambda output: seen.append(output.clone())}
        with self._replay.recording(), on_outputs(watch):
            clean = model.log_odds(model.images[examples], examples)
        model.check_arguments(len(examples))
        if not seen:
            raise ValueError(
                f"The layer {plan.sites[0].name!r} never ran on these inputs. If the model has "
                "changed since the first call, make a new explainer."
            )
        self.targets = model.targets(target, clean, examples).to(clean.device)
        self.log_odds = clean.gather(1, self.targets[:, None])[:, 0]
        self.squared = standardise(self.grid.to_tokens(seen[0]), layers[0]).square()
        self.counted = layers[0].active if self.convolutional else torch.tensor(True)

        n_samples, device = settings.n_noise_samples, model.images.device
        self._members = torch.arange(len(examples)).repeat_interleave(n_samples)
        self._generators = [
            make_generator(seeds[example], sample, device)
            for example in examples.tolist()
            for sample in range(n_samples)
        ]

    def first_information(self, gate: Tensor) -> Tensor:
        """(examples, tokens, channels). No noise has reached this layer, so it needs no pass."""
        return information(gate, self.squared) * self.counted

    def run(self, gate: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """For each chunk of rows: the targets' log-odds, and if all the layers
        are bounded, the mean information in each later one."""
        for rows in torch.arange(len(self._members)).split(self._model.batch_size):
            members = self._members[rows]
            generators = [self._generators[row] for row in rows.tolist()]
            later: list[Tensor] = []
            actions = {
                site.module: partial(self._disturb, index, gate[members], generators, later)
                for index, site in enumerate(self._plan.sites)
            }
            examples = self._examples[members]
            with self._replay.playing(members), on_outputs(actions):
                log_odds = self._model.log_odds(self._model.images[examples], examples)
            yield log_odds.gather(1, self.targets[members, None])[:, 0], later

    def _disturb(
        self,
        index: int,
        gate: Tensor,
        generators: Sequence[torch.Generator],
        later: list[Tensor],
        output: Tensor,
    ) -> Tensor:
        grid, layer = self._plan.sites[index].grid, self._layers[index]
        activations = grid.to_tokens(output).to(gate.dtype)
        gate = gate_on(gate, self.grid, grid)
        if index and self._settings.bounds_all_layers:
            later.append(information(gate, standardise(activations, layer).square()).mean((1, 2)))
        # Always float32, so that a seed means the same noise at every precision.
        noise = torch.empty(activations.shape, dtype=torch.float32, device=gate.device)
        for row, generator in zip(noise, generators, strict=True):
            row.normal_(generator=generator)
        noisy = add_noise(activations, gate, layer, noise.to(gate.dtype))
        if self.convolutional:
            noisy = noisy * layer.active
        return grid.from_tokens(noisy.to(output.dtype))
