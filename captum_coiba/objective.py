"""This module holds the bottleneck's objective: keep the target, and let little information pass.

A gate is a logit, and lambda = sigmoid(gate) is the share of a token's signal that passes. With
noise eta ~ N(0, 1), and a mean mu and a spread sigma (see `shuffling.py` and `calibration.py`), the
bottleneck replaces the output r of each of its layers by

    z = lambda * r + (1 - lambda) * (mu + sigma * eta)

The loss is beta * information - score. The information is how much z still tells about r, and the
score is a number that rises with the model's confidence in the target, such as its logarithm
(Hong, Kim, Jeon and Lee, CVPR 2025).

Activations have the shape (rows, tokens, channels), and a "unit" is one channel of one token. Gates
have the same shape, but their last axis has length 1 if the channels share a gate. A "copy" is one
example with its own draws of noise. A "reading" is the model's answer for the target, as a
`Reading`, and a "site" is a layer that gets the bottleneck.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from captum_common.layers.hooks import on_outputs
from captum_common.layers.tokens import Site, TokenMap
from captum_common.maps import gaussian_kernel, resize, smoothed
from captum_common.question import Question
from captum_common.score.readings import Reading, joined
from captum_common.seeding import make_generator

from .balanced import Balanced
from .plan import Plan, Replay
from .presets import FastPreset, IBAPreset, Preset
from .shuffling import run_shuffled_copy
from .statistics import LayerStatistics

# A gate of this value lets 99% of the signal pass.
OPEN_GATE = 5.0
# `gate_for` searches the gates up to this size, to within a millionth.
_LARGEST_GATE = 32.0
_N_BISECTIONS = 25
# Lambda is clamped to this distance from 0 and 1 before its logit is taken, so the gate is finite.
_LOGIT_MARGIN = 1e-6
# This factor keeps small gradients from vanishing in float16. A power of two adds no rounding.
_LOSS_SCALE = 256.0

_NOT_FINITE = "The model's gradients are NaN or infinite. Try float32 or bfloat16."
_NO_GRADIENT = (
    "No gradient reaches the layers from the model's output. Remove any no_grad, detach or numpy "
    "from the forward function, and give its checkpoints use_reentrant=False. Or use MHE, which "
    "needs no gradient."
)


class MeanReading(NamedTuple):
    """This holds `Reading.value` and `Reading.kept`, averaged over each example's noisy copies."""

    value: Tensor
    kept: Tensor


class Gradients(NamedTuple):
    """This holds the gradients of the loss's two terms with respect to the gates.

    Attributes:
        score: The gradient of the score, in the shape of the gates.
        information: The gradient of the mean information, in the same shape.
        reading: The model's answer in the passes that gave these gradients.
    """

    score: Tensor
    information: Tensor
    reading: MeanReading


class _Chunk(NamedTuple):
    """A chunk lists the copies that share a pass, and says whether it runs under `Balanced`."""

    copies: Tensor
    is_balanced: bool


class Objective:
    """This is the objective of CoIBA's paper. A token has one gate for all channels and layers.

    It runs the clean images once, and then any number of noisy copies of them. Each copy has a
    generator of its own, so its noise depends neither on the other examples nor on the chunk size.

    Attributes:
        token_map: Where the tokens lie that the gates belong to.
        clean: The reading of the clean images.
        shuffled: The reading of their shuffled copies, or None if there is a calibration.
        squared_z_scores: ((r - mu) / sigma) ** 2 for the first layer's clean output r. If there are
            parallel branches, it holds the channels of the first layer of each.
    """

    def __init__(
        self,
        question: Question,
        plan: Plan,
        layers: Sequence[LayerStatistics] | None,
        preset: Preset,
        seeds: Sequence[int],
    ) -> None:
        """Run the clean images, and without calibrated `layers` their shuffled copies too.

        `question` may hold only a part of the user's batch, but `seeds` has a seed for every
        example of the whole batch.
        """
        self._question = question
        self._sites = plan.sites
        self._entries = plan.entries
        self._preset = preset
        self._replay = Replay(plan.skippable)
        self.token_map = plan.token_map
        self.clean, activations = self._run_clean()
        self.shuffled: Reading | None = None
        if layers is None:
            layers, self.shuffled = run_shuffled_copy(question, plan)
        self._layers = layers
        self.squared_z_scores = self._z_scores_at_entries(activations)

        batch = question.batch
        self._example_of_copy = batch.examples.repeat_interleave(preset.n_noise_samples)
        self._generators = [
            make_generator(seeds[position], sample, batch.device)
            for position in question.runner.positions
            for sample in range(preset.n_noise_samples)
        ]
        self._copy_is_balanced = self._example_is_balanced()[self._example_of_copy]

    def initial_parameters(self) -> Tensor:
        """Return the parameters as they are before the first update, in the shape of the gates."""
        return torch.full_like(self.squared_z_scores[..., :1], self._preset.start)

    def gate(self, parameters: Tensor) -> Tensor:
        """Return the gates that the parameters stand for. A subclass may smooth them."""
        return parameters

    def information(self, gate: Tensor) -> Tensor:
        """Return the nats that pass the first layer, (examples, tokens, channels).

        This needs no pass of the model. No noise is added before the first layer, so its output r
        is always the clean one.
        """
        return self._without_inactive_units(_information(gate, self.squared_z_scores))

    def gate_for(self, nats: Tensor) -> Tensor:
        """Return the gates through which each token passes these nats, (examples, tokens, 1).

        The information rises with the gate, so bisection finds it.
        """
        mean_squares = self.squared_z_scores.mean(2, keepdim=True)
        nats_per_channel = nats / self.squared_z_scores.shape[2]
        gate = torch.zeros_like(nats)
        for bisection in range(1, _N_BISECTIONS + 1):
            shortfall = nats_per_channel - _information(gate, mean_squares)
            gate += shortfall.sign() * _LARGEST_GATE / 2**bisection
        return gate

    def gradients(self, gate: Tensor) -> Gradients:
        """Run the noisy copies, and return the gradients at these gates.

        Each chunk has its own backward pass, so only one graph of the model exists at a time.
        """
        gate = gate.detach().requires_grad_()
        score_gradient = torch.zeros_like(gate)
        mean_information = self.information(gate).mean((1, 2))
        (information_gradient,) = torch.autograd.grad(mean_information.sum(), gate)

        chunks = self._chunks(self._copy_is_balanced)
        readings = []
        for chunk in chunks:
            reading, later_information = self._run_noisy(gate, chunk)
            if not reading.log_odds.requires_grad:
                raise ValueError(_NO_GRADIENT)
            counts_later_layers = len(later_information) > 0
            scores = self._score(reading)
            score_gradient += self._gradient(scores, gate, retain_graph=counts_later_layers)
            if counts_later_layers:
                information_gradient += self._gradient(torch.stack(later_information), gate)
            readings.append(reading.map(Tensor.detach))

        is_finite = (score_gradient + information_gradient).isfinite().all()
        self._question.checks.require(_NOT_FINITE, is_finite)
        if self._preset.bound == "all":
            information_gradient /= len(self._sites)
        return Gradients(score_gradient, information_gradient, self._mean_reading(readings, chunks))

    def read_through(self, gate: Tensor) -> MeanReading:
        """Run the noisy copies without gradients, and return the answer through these gates."""
        chunks = self._chunks(copy_is_balanced=torch.zeros_like(self._copy_is_balanced))
        readings = []
        for chunk in chunks:
            reading, _ = self._run_noisy(gate, chunk)
            readings.append(reading)
        return self._mean_reading(readings, chunks)

    def _score(self, reading: Reading) -> Tensor:
        """Return the loss's score term, which for a class is the log-confidence."""
        return reading.merit

    def _example_is_balanced(self) -> Tensor:
        """Tell for each example, on the CPU, whether it gets the gradient of `balanced.py`."""
        return torch.zeros(len(self._question.batch), dtype=torch.bool)

    def _mix(
        self, activations: Tensor, gate: Tensor, layer: LayerStatistics, noise: Tensor
    ) -> Tensor:
        """Return z = lambda * r + (1 - lambda) * (mu + sigma * eta)."""
        replacement = torch.addcmul(layer.mean, layer.std, noise)
        return torch.lerp(replacement, activations, gate.sigmoid())

    def _without_inactive_units(self, values: Tensor) -> Tensor:
        """Return the values as they are. Only IBA leaves some units out."""
        return values

    def _run_clean(self) -> tuple[Reading, dict[str, Tensor]]:
        """Return the reading of the clean images, and each entry's activations by its name."""
        question = self._question
        batch = question.batch
        entry_names = {self._sites[number].name for number in self._entries}
        names_that_ran = set()
        activations = {}

        def keep(site: Site, output: Tensor) -> None:
            names_that_ran.add(site.name)
            if site.name in entry_names:
                activations[site.name] = site.tokens.to_tokens(output).clone()

        hooks = {site.module: partial(keep, site) for site in self._sites}
        with self._replay.recording(), on_outputs(hooks):
            reading = question.read(question.runner.run(batch.inputs.clone(), batch.examples))
        question.interpreter.check_arguments(question.runner, batch, len(batch))
        for site in self._sites:
            if site.name not in names_that_ran:
                raise ValueError(
                    f"The layer {site.name!r} never ran on these inputs. If the model has changed "
                    "since the first call, make a new explainer."
                )
        return reading, activations

    def _z_scores_at_entries(self, activations: Mapping[str, Tensor]) -> Tensor:
        """Return `squared_z_scores`, with every branch's tokens brought to the gates' grid."""
        by_entry = []
        for number in self._entries:
            site = self._sites[number]
            scores = _squared_z_scores(activations[site.name], self._layers[number])
            if site.tokens is not self.token_map:
                on_grid = resize(site.tokens.to_image(scores), self.token_map.shape)
                scores = scores.new_ones(len(scores), len(self.token_map.cells), scores.shape[2])
                scores[:, self.token_map.patches] = on_grid.flatten(2).mT
            by_entry.append(scores)
        return torch.cat(by_entry, dim=2)

    def _chunks(self, copy_is_balanced: Tensor) -> list[_Chunk]:
        """Split the copies into passes. All the copies of a pass get the same kind of gradient."""
        size = self._question.runner.chunks.size
        chunks = []
        for is_balanced in (False, True):
            (copies,) = torch.where(copy_is_balanced == is_balanced)
            if len(copies) > 0:
                chunks += [_Chunk(piece, is_balanced) for piece in copies.split(size)]
        return chunks

    def _run_noisy(self, gate: Tensor, chunk: _Chunk) -> tuple[Reading, list[Tensor]]:
        """Run one chunk through the bottleneck. Return its reading and `later_information`.

        With `bound="all"`, that list has a tensor for each layer after the first, which holds each
        copy's mean information, (copies,). Otherwise the list is empty.
        """
        question = self._question
        examples = self._example_of_copy[chunk.copies]
        generators = [self._generators[copy] for copy in chunk.copies.tolist()]
        later_information: list[Tensor] = []

        def bottleneck(layer_number: int, copy_gates: Tensor, output: Tensor) -> Tensor:
            token_map = self._sites[layer_number].tokens
            layer = self._layers[layer_number].for_rows(examples)
            activations = token_map.to_tokens(output).to(gate.dtype)
            layer_gate = _gate_on_grid(copy_gates, self.token_map, token_map)
            if layer_number not in self._entries and self._preset.bound == "all":
                nats = _information(layer_gate, _squared_z_scores(activations, layer))
                later_information.append(nats.mean((1, 2)))
            noise = _draw_noise(activations, generators)
            noisy = self._mix(activations, layer_gate, layer, noise)
            return token_map.from_tokens(self._without_inactive_units(noisy).to(output.dtype))

        hooks = {
            site.module: partial(bottleneck, layer_number, gate[examples])
            for layer_number, site in enumerate(self._sites)
        }
        gradient_rules = Balanced() if chunk.is_balanced else nullcontext()
        with self._replay.playing(examples), on_outputs(hooks), gradient_rules:
            model_pass = question.runner.run(question.batch.inputs[examples], examples)
        return question.read(model_pass), later_information

    def _gradient(self, values: Tensor, gate: Tensor, retain_graph: bool = False) -> Tensor:
        """Return what one chunk's values add to the gradient of the mean over all the copies."""
        scaled_sum = _LOSS_SCALE * values.sum()
        (scaled_gradient,) = torch.autograd.grad(
            scaled_sum, gate, retain_graph=retain_graph, materialize_grads=True
        )
        return scaled_gradient / (_LOSS_SCALE * self._preset.n_noise_samples)

    def _mean_reading(self, readings: Sequence[Reading], chunks: Sequence[_Chunk]) -> MeanReading:
        """Average the readings of the chunks over the copies of each example."""
        copy_of_row = torch.cat([chunk.copies for chunk in chunks])
        rows_of_example = copy_of_row.argsort().view(-1, self._preset.n_noise_samples)
        by_example = joined(readings).at(rows_of_example)
        return MeanReading(by_example.value.mean(1), by_example.kept.mean(1))


class BalancedObjective(Objective):
    """This is the objective of CoIBA's fast preset, with smooth gates and a less noisy gradient."""

    _preset: FastPreset

    def gate(self, parameters: Tensor) -> Tensor:
        """Return the parameters, blurred over the patch grid. Other tokens are not blurred."""
        preset = self._preset
        is_cnn = self.token_map.is_convolutional
        sigma = preset.convolutional_smoothing if is_cnn else preset.smoothing
        lengths = [sigma / n_tokens for n_tokens in self.token_map.shape]
        gate = parameters.clone()
        on_grid = self.token_map.to_image(parameters)
        gate[:, self.token_map.patches, 0] = smoothed(on_grid, lengths).flatten(1)
        return gate

    def gradients(self, gate: Tensor) -> Gradients:
        gradients = super().gradients(gate)
        if self.clean.two_sided:
            # The target is a value that should not change, such as a predicted age. So a token
            # matters whether it raises the value or lowers it.
            return gradients._replace(score=gradients.score.abs())
        return gradients

    def _score(self, reading: Reading) -> Tensor:
        """Return the log-odds, whose gradient does not vanish when the model is certain."""
        return reading.log_odds

    def _example_is_balanced(self) -> Tensor:
        """Choose the balanced gradient for the examples whose target is the predicted class.

        For another class to win, the attention must move away from the predicted class's object.
        The balanced gradient holds the attention constant, so it cannot see that effect.
        """
        return self.clean.predicted.flatten().cpu()

    def _mix(
        self, activations: Tensor, gate: Tensor, layer: LayerStatistics, noise: Tensor
    ) -> Tensor:
        """Return the same z, but detach its noise term, which would make the gradient noisy."""
        signal_share = gate.sigmoid()
        without_noise = torch.lerp(layer.mean, activations, signal_share)
        return without_noise + (1 - signal_share.detach()) * layer.std * noise


class IBAObjective(Objective):
    """This is IBA's objective, with a gate for each token and channel of a single layer.

    On a CNN the gates are blurred, and the units that are nearly always zero are left out, as in
    the authors' code (Schulz et al., ICLR 2020).
    """

    _preset: IBAPreset

    def initial_parameters(self) -> Tensor:
        return self.squared_z_scores.new_full(self.squared_z_scores.shape, self._preset.start)

    def gate(self, parameters: Tensor) -> Tensor:
        """Return the gates whose lambda is, on a CNN, a Gaussian blur of the parameters' lambda."""
        if not self.token_map.is_convolutional:
            return parameters
        signal_share = self.token_map.to_image(parameters.sigmoid())
        blurred = _blur(signal_share, self._preset.blur_sigma, self._preset.blur_radius)
        return _gates_from_grid(blurred)

    def _without_inactive_units(self, values: Tensor) -> Tensor:
        """Return the values with zeros, on a CNN, for the units that are nearly always zero."""
        if not self.token_map.is_convolutional or self.shuffled is not None:
            return values
        return values * self._layers[0].active.to(values.dtype)


def make_objective(
    question: Question,
    plan: Plan,
    layers: Sequence[LayerStatistics] | None,
    preset: Preset,
    seeds: Sequence[int],
) -> Objective:
    """Return the kind of objective that the preset calls for."""
    if preset.per_channel:
        return IBAObjective(question, plan, layers, preset, seeds)
    if preset.balanced:
        return BalancedObjective(question, plan, layers, preset, seeds)
    return Objective(question, plan, layers, preset, seeds)


def _squared_z_scores(activations: Tensor, layer: LayerStatistics) -> Tensor:
    return ((activations - layer.mean) / layer.std).square()


def _information(gate: Tensor, squared_z_scores: Tensor) -> Tensor:
    """Return each unit's KL divergence, in nats, of z given r from the noise alone.

    With u = (r - mu) / sigma, it is

        KL = -log(1 - lambda) + ((1 - lambda) ** 2 + lambda ** 2 * u ** 2 - 1) / 2

    The first term equals softplus(gate), which stays finite where lambda rounds to 1.
    """
    noise_share = (-gate).sigmoid()
    log_term = functional.softplus(gate)
    signal_share = gate.sigmoid()
    return log_term + (noise_share.square() + signal_share.square() * squared_z_scores - 1) / 2


def _draw_noise(activations: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
    """Return standard normal noise like the activations, each row from its own generator."""
    # It is always drawn in float32, so that a seed means the same noise at every precision.
    noise = torch.empty(activations.shape, dtype=torch.float32, device=activations.device)
    for row, generator in zip(noise, generators, strict=True):
        row.normal_(generator=generator)
    return noise.to(activations.dtype)


def _gate_on_grid(gate: Tensor, source: TokenMap, destination: TokenMap) -> Tensor:
    """Return the gates for a layer whose tokens may lie on another grid, by resizing lambda.

    An extra token, such as a class token, keeps its gate if both layers have the same number of
    prefix tokens. Otherwise it gets an open gate.
    """
    if source.shape == destination.shape and source.cells == destination.cells:
        return gate
    new_gate = gate.new_full((len(gate), len(destination.cells), 1), OPEN_GATE)
    signal_share = resize(source.to_image(gate.sigmoid()), destination.shape)
    new_gate[:, destination.patches] = _gates_from_grid(signal_share)
    if source.n_prefix == destination.n_prefix:
        new_gate[:, : source.n_prefix] = gate[:, : source.n_prefix]
    return new_gate


def _gates_from_grid(signal_share: Tensor) -> Tensor:
    """Turn lambda, (rows, channels, h, w), into gates of shape (rows, h * w, channels)."""
    return signal_share.flatten(2).mT.logit(_LOGIT_MARGIN)


def _blur(maps: Tensor, sigma: float, radius: int) -> Tensor:
    """Blur each channel of (rows, channels, h, w) with a Gaussian, reflected at the border."""
    width = 2 * radius + 1
    kernel = gaussian_kernel(width, sigma).to(maps)
    is_large_enough_to_reflect = min(maps.shape[2:]) > radius
    padding_mode = "reflect" if is_large_enough_to_reflect else "replicate"
    padded = functional.pad(maps, [radius] * 4, mode=padding_mode)
    # The last two axes of the windows hold the neighbourhood of each position.
    windows = padded.unfold(2, width, 1).unfold(3, width, 1)
    return (windows * kernel * kernel[:, None]).sum((-1, -2))
