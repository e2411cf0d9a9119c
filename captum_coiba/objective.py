"""The loss of a batch of gates: keep the target's confidence, and let little information pass.

The bottleneck's mathematics. A gate is a logit: lambda = sigmoid(gate).

Activations and gates are (rows, tokens, channels); a gate that the channels share has one.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from captum_common.layers.tokens import TokenMap
from captum_common.layers.tracing import on_outputs
from captum_common.maps import along_axes, gaussian_matrix, resize
from captum_common.question import Question
from captum_common.score.readings import Reading, joined
from captum_common.seeding import make_generator

from .balanced import Balanced
from .presets import Preset
from .replay import Plan, Replay
from .statistics import LayerStatistics

_OPEN = 5.0
_SATURATION = 1e-6


def add_noise(activations: Tensor, gate: Tensor, layer: LayerStatistics, noise: Tensor) -> Tensor:
    """z = lambda * r + (1 - lambda) * (mu + sigma * eta)."""
    return torch.lerp(torch.addcmul(layer.mean, layer.std, noise), activations, gate.sigmoid())


def add_held_noise(
    activations: Tensor, gate: Tensor, layer: LayerStatistics, noise: Tensor
) -> Tensor:
    """The same z. Its gradient leaves out the noise's term, which one sample would only blur."""
    kept = gate.sigmoid()
    return torch.lerp(layer.mean, activations, kept) + (1 - kept.detach()) * layer.std * noise


def standardise(activations: Tensor, layer: LayerStatistics) -> Tensor:
    return (activations - layer.mean) / layer.std


def information(gate: Tensor, squared: Tensor) -> Tensor:
    """KL(z | r against the noise alone) in nats, given the standardised activations' squares."""
    closed = (-gate).sigmoid()
    return functional.softplus(gate) + (closed.square() + gate.sigmoid().square() * squared - 1) / 2


def gate_on(gate: Tensor, own: TokenMap, other: TokenMap) -> Tensor:
    """The gate for a layer on another grid. Extra tokens that have no counterpart stay open."""
    if (own.shape, own.cells) == (other.shape, other.cells):
        return gate
    moved = gate.new_full((len(gate), len(other.cells), 1), _OPEN)
    kept = resize(own.to_image(gate.sigmoid()), other.shape)
    moved[:, other.patches] = kept.flatten(2).mT.logit(_SATURATION)
    if own.n_prefix == other.n_prefix:
        moved[:, : own.n_prefix] = gate[:, : own.n_prefix]
    return moved


def smoothed_gate(gate: Tensor, grid: TokenMap, sigma: float) -> Tensor:
    """A Gaussian mean round each patch token. Extra tokens keep their own gate."""
    matrices = [functional.normalize(gaussian_matrix(n, sigma / n), p=1) for n in grid.shape]
    smooth = gate.clone()
    smooth[:, grid.patches, 0] = along_axes(grid.to_image(gate)[:, 0], matrices).flatten(1)
    return smooth


def blurred(gate: Tensor, grid: TokenMap) -> Tensor:
    """IBA's smoothing of lambda on a CNN: a Gaussian of sigma 1, five wide, reflected."""
    kernel = (-0.5 * torch.arange(-2, 3).to(gate).square()).softmax(0)
    kept = grid.to_image(gate.sigmoid())
    mode = "reflect" if min(grid.shape) > 2 else "replicate"
    windows = functional.pad(kept, (2, 2, 2, 2), mode=mode).unfold(2, 5, 1).unfold(3, 5, 1)
    return (windows * kernel * kernel[:, None]).sum((-1, -2)).flatten(2).mT.logit(_SATURATION)


Groups = Mapping[bool, Tensor]  # the noisy copies, by whether their backward pass is balanced
_LOSS_SCALE = 256.0  # keeps small gradients from vanishing in float16; exact, as a power of two
_NOT_FINITE = "The model's gradients are NaN or infinite. Try float32 or bfloat16."


class Through(NamedTuple):
    """Each example's mean over its noisy copies, of these two properties of a `Reading`."""

    value: Tensor
    kept: Tensor


class Slopes(NamedTuple):
    """The gradients by the gate of the loss's two terms, and what passes that gate."""

    score: Tensor
    information: Tensor
    through: Through


class Objective:
    """CoIBA's: one gate per token, which all the channels and layers share.

    It runs the clean images once, and then any number of noisy copies of them. Each copy has a
    generator of its own, so its noise depends neither on its batch mates nor on the chunk size.
    """

    _add_noise = staticmethod(add_noise)

    def __init__(
        self,
        question: Question,
        plan: Plan,
        layers: Sequence[LayerStatistics],
        preset: Preset,
        seeds: Sequence[int],
    ) -> None:
        self._question, self._sites, self._layers, self._preset = (
            question,
            plan.sites,
            layers,
            preset,
        )
        self.tokens = plan.sites[0].tokens
        self._replay = Replay(plan.skippable)
        seen: list[Tensor] = []
        watch = {plan.sites[0].module: lambda output: seen.append(output.clone())}
        with self._replay.recording(), on_outputs(watch):
            self.clean = question.read(
                question.runner.run(question.batch.inputs.clone(), question.batch.examples)
            )
        question.interpreter.check_arguments(
            question.runner, question.batch, len(question.batch.inputs)
        )
        if not seen:
            raise ValueError(
                f"The layer {plan.sites[0].name!r} never ran on these inputs. If the model has "
                "changed since the first call, make a new explainer."
            )
        self.squared = standardise(self.tokens.to_tokens(seen[0]), layers[0]).square()
        self._examples = question.batch.examples.repeat_interleave(preset.n_noise_samples)
        self._generators = [
            make_generator(seeds[place], sample, question.batch.inputs.device)
            for place in question.runner.positions
            for sample in range(preset.n_noise_samples)
        ]
        # A pass has one kind of gradient, so the copies that want the same run together.
        balances, copies = self._balances()[self._examples], torch.arange(len(self._examples))
        self._groups = {False: copies[~balances], True: copies[balances]}

    def start(self) -> Tensor:
        """The parameters before the first update."""
        return torch.full_like(self.squared[..., :1], self._preset.start)

    def gate(self, parameters: Tensor) -> Tensor:
        return parameters

    def information(self, gate: Tensor) -> Tensor:
        """(examples, tokens, channels) at the first layer, which no noise has reached yet."""
        return self._counted(information(gate, self.squared))

    def slopes(self, gate: Tensor) -> Slopes:
        """The model's graph is freed chunk by chunk."""
        leaf, readings = gate.detach().requires_grad_(), []
        of_score = torch.zeros_like(leaf)
        (of_bound,) = torch.autograd.grad(self.information(leaf).mean((1, 2)).sum(), leaf)

        def gradient_of(losses: Tensor, keep: bool) -> Tensor:
            total = _LOSS_SCALE * losses.sum()
            (part,) = torch.autograd.grad(total, leaf, retain_graph=keep, materialize_grads=True)
            return part / (_LOSS_SCALE * self._preset.n_noise_samples)

        for reading, later in self._noisy_passes(leaf, self._groups):
            if not reading.log_odds.requires_grad:
                raise ValueError(
                    "No gradient reaches the layers from the model's output. Remove any no_grad, "
                    "detach or numpy from the forward function, and give its checkpoints "
                    "use_reentrant=False. Or use MHE, which needs no gradient."
                )
            of_score += gradient_of(self._score(reading), keep=bool(later))
            if later:
                of_bound += gradient_of(torch.stack(later), keep=False)
            readings.append(reading.map(Tensor.detach))
        self._question.checks.require(_NOT_FINITE, (of_score + of_bound).isfinite().all())
        of_bound /= len(self._sites) if self._preset.bound == "all" else 1
        return Slopes(of_score, of_bound, self._averaged(readings, self._groups))

    def through(self, gate: Tensor) -> Through:
        every = {False: torch.arange(len(self._examples))}
        return self._averaged([reading for reading, _ in self._noisy_passes(gate, every)], every)

    def _averaged(self, readings: Sequence[Reading], groups: Groups) -> Through:
        order = torch.cat([*groups.values()]).argsort().view(len(self.squared), -1)
        whole = joined(readings).at(order)
        return Through(whole.value.mean(1), whole.kept.mean(1))

    def _score(self, reading: Reading) -> Tensor:
        return reading.merit

    def _balances(self) -> Tensor:
        """For each example, whether its backward pass is the balanced one."""
        return torch.zeros(len(self.squared), dtype=torch.bool)

    def _counted(self, values: Tensor) -> Tensor:
        """The values of the units that count."""
        return values

    def _noisy_passes(self, gate: Tensor, groups: Groups) -> Iterator[tuple[Reading, list[Tensor]]]:
        """For each chunk: its reading, and the mean information in each later layer that pays."""
        question = self._question
        size = question.runner.chunks.size
        chunks = [
            (kind, rows) for kind, own in groups.items() for rows in own.split(size) if len(rows)
        ]
        for balanced, rows in chunks:
            rules = Balanced() if balanced else nullcontext()
            examples = self._examples[rows]
            generators = [self._generators[row] for row in rows.tolist()]
            later: list[Tensor] = []
            actions = {
                site.module: partial(self._disturb, index, gate[examples], generators, later)
                for index, site in enumerate(self._sites)
            }
            with self._replay.playing(examples), on_outputs(actions), rules:
                done = question.runner.run(question.batch.inputs[examples], examples)
            yield question.read(done), later

    def _disturb(
        self,
        index: int,
        gate: Tensor,
        generators: Sequence[torch.Generator],
        later: list[Tensor],
        output: Tensor,
    ) -> Tensor:
        tokens, layer = self._sites[index].tokens, self._layers[index]
        activations = tokens.to_tokens(output).to(gate.dtype)
        gate = gate_on(gate, self.tokens, tokens)
        if index and self._preset.bound == "all":
            later.append(information(gate, standardise(activations, layer).square()).mean((1, 2)))
        # Always float32, so that a seed means the same noise at every precision.
        noise = torch.empty(activations.shape, dtype=torch.float32, device=gate.device)
        for row, generator in zip(noise, generators, strict=True):
            row.normal_(generator=generator)
        noisy = self._add_noise(activations, gate, layer, noise.to(gate.dtype))
        return tokens.from_tokens(self._counted(noisy).to(output.dtype))


class BalancedObjective(Objective):
    """The fast preset's: the same bottleneck, with a smooth gate and a far less noisy gradient."""

    _add_noise = staticmethod(add_held_noise)

    def gate(self, parameters: Tensor) -> Tensor:
        return smoothed_gate(parameters, self.tokens, self._preset.smoothing)

    def slopes(self, gate: Tensor) -> Slopes:
        found = super().slopes(gate)
        return found._replace(score=found.score.abs()) if self.clean.two_sided else found

    def _score(self, reading: Reading) -> Tensor:
        return reading.log_odds

    def _balances(self) -> Tensor:
        """Another class must draw the attention away from the predicted one, and the balanced
        pass, which holds the attention constant, cannot see how."""
        return self.clean.predicted.flatten().cpu()


class ChannelObjective(Objective):
    """IBA's: a gate per token and channel, at one layer. On a CNN the gate is smoothed, and units
    that are always off get no noise."""

    def start(self) -> Tensor:
        return torch.full_like(
            self.squared, self._preset.start, memory_format=torch.contiguous_format
        )

    def gate(self, parameters: Tensor) -> Tensor:
        return blurred(parameters, self.tokens) if self.tokens.axes == "BDHW" else parameters

    def _counted(self, values: Tensor) -> Tensor:
        return values * self._layers[0].active if self.tokens.axes == "BDHW" else values
