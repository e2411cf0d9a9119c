"""Figures that say how far a sampled map can be trusted."""

from collections.abc import Sequence

import torch
from torch import Tensor

from captum_common.warnings import NoisyMapWarning, UnfittedWarning

from ..samples import Samples, Trace
from .jackknife import HALVES

LOWEST_AGREEMENT = 0.3
LOWEST_ACCEPTANCE = 0.02
LOWEST_SAMPLE_SIZE = 20.0
DISAGREEMENT = NoisyMapWarning(
    f"The chains disagree about the map (chain_agreement is under {LOWEST_AGREEMENT}), so much of "
    "it is sampling noise. Raise n_samples, or use a coarser grid."
)
NONE_WITHIN_EPSILON = UnfittedWarning(
    "No smaller image keeps the confidence: not one mask came within epsilon, so the map rests on "
    "masks that miss it. Raise epsilon, use a finer grid, or try other baselines."
)
POOR_MIXING = NoisyMapWarning(
    f"The chains hardly moved (acceptance_rate is under {LOWEST_ACCEPTANCE}, or "
    f"effective_sample_size under {LOWEST_SAMPLE_SIZE:g}), so the map rests on few masks. Raise "
    "n_samples or epsilon, or use preset='fast'."
)


def of_chains(stages: Sequence[Samples], replicates: Sequence[Tensor]) -> dict[str, Tensor]:
    """By the names of the record's fields, for the examples whose maps `replicates` holds."""
    traces = [stage.trace for stage in stages]
    return {
        "acceptance_rate": acceptance_rate(traces),
        "effective_sample_size": sample_size(traces),
        "chain_agreement": torch.stack([chain_agreement(maps) for maps in replicates]),
    }


def all_beyond(stages: Sequence[Samples], epsilon: float) -> Tensor:
    """For each example, whether every query moved the prediction by epsilon or more."""
    within = [(stage.trace.fresh & (stage.trace.distance < epsilon)).flatten(1) for stage in stages]
    return ~torch.cat(within, dim=1).any(1)


def acceptance_rate(traces: Sequence[Trace]) -> Tensor:
    """Among the proposals after burn-in that differed from their chain's state."""
    tried = torch.stack([t.fresh[..., t.burn_in :, :].sum((-2, -1)) for t in traces]).sum(0)
    accepted = torch.stack([trace.recorded.sum((-2, -1)) for trace in traces]).sum(0)
    return accepted.double() / tried.clamp(min=1)


def sample_size(traces: Sequence[Trace]) -> Tensor:
    sizes = [effective_sample_size(trace.visited[..., trace.burn_in :, :, :]) for trace in traces]
    return torch.stack(sizes).sum(0)


def mixes_poorly(traces: Sequence[Trace]) -> bool:
    few = sample_size(traces) < LOWEST_SAMPLE_SIZE
    return bool(few | (acceptance_rate(traces) < LOWEST_ACCEPTANCE))


def effective_sample_size(visited: Tensor) -> Tensor:
    """How many independent masks the visits, (..., steps, chains, cells), are worth.

    The autocorrelation is pooled over chains and cells about their common mean, so chains that
    are stuck apart count once each. It is summed up to its first negative value.
    """
    n_steps, n_chains = visited.shape[-3:-1]
    chains = visited.unbind(-2)  # one at a time, to bound the memory
    mean = sum(chain.sum(-2, keepdim=True) for chain in chains) / (n_steps * n_chains)
    spectra = (torch.fft.rfft(chain.float() - mean, n=2 * n_steps, dim=-2) for chain in chains)
    power = sum(spectrum.abs().square().sum(-1) for spectrum in spectra)
    covariance = torch.fft.irfft(power, n=2 * n_steps)[..., :n_steps]
    correlation = covariance[..., 1:] / covariance[..., :1]
    positive = (correlation > 0).cumprod(-1)
    size = n_steps * n_chains / (1 + 2 * (correlation * positive).sum(-1)).double()
    return size.masked_fill(covariance[..., 0] <= 0, 1)


def chain_agreement(maps: Tensor) -> Tensor:
    """The correlation between the maps of two halves of the chains."""
    one, other = (half - half.mean() for half in maps[HALVES].double())
    return ((one * other).sum() / (one.norm() * other.norm())).nan_to_num(0.0).clamp(-1, 1)
