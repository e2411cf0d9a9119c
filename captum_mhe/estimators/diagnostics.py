"""Figures that say how far a sampled map can be trusted."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..samples import Samples, Trace
from .jackknife import HALVES

LOWEST_AGREEMENT = 0.3
LOWEST_ACCEPTANCE = 0.02
LOWEST_SAMPLE_SIZE = 20.0
DISAGREEMENT = (
    f"The chains disagree about the map (chain_agreement is under {LOWEST_AGREEMENT}), so much of "
    "it is sampling noise. Raise n_samples, or use a coarser grid."
)
NONE_WITHIN_EPSILON = (
    "No smaller image keeps the confidence: not one mask came within epsilon, so the map rests on "
    "masks that miss it. Raise epsilon, use a finer grid, or try other baselines."
)
POOR_MIXING = (
    f"The chains hardly moved (acceptance_rate is under {LOWEST_ACCEPTANCE}, or "
    f"effective_sample_size under {LOWEST_SAMPLE_SIZE:g}), so the map rests on few masks. Raise "
    "n_samples or epsilon, or use preset='fast'."
)


def of_chains(stages: Sequence[Samples], replicates: Sequence[Tensor]) -> dict[str, Tensor]:
    """By the names of the record's fields, for the examples whose maps `replicates` holds."""
    each = [[stage.trace.of(example) for stage in stages] for example in range(len(replicates))]
    figures = {
        "acceptance_rate": map(acceptance_rate, each),
        "effective_sample_size": map(sample_size, each),
        "chain_agreement": map(chain_agreement, replicates),
    }
    return {name: torch.tensor([*values], dtype=torch.float64) for name, values in figures.items()}


def all_beyond(stages: Sequence[Samples], epsilon: float) -> Tensor:
    """For each example, whether every query moved the prediction by epsilon or more."""
    within = [(stage.trace.fresh & (stage.trace.distance < epsilon)).flatten(1) for stage in stages]
    return ~torch.cat(within, dim=1).any(1)


def acceptance_rate(traces: Sequence[Trace]) -> float:
    """Among the proposals after burn-in that differed from their chain's state."""
    tried = sum(int(trace.fresh[trace.burn_in :].sum()) for trace in traces)
    return sum(int(trace.recorded.sum()) for trace in traces) / max(tried, 1)


def sample_size(traces: Sequence[Trace]) -> float:
    return sum(effective_sample_size(trace.visited[trace.burn_in :]) for trace in traces)


def mixes_poorly(traces: Sequence[Trace]) -> bool:
    return acceptance_rate(traces) < LOWEST_ACCEPTANCE or sample_size(traces) < LOWEST_SAMPLE_SIZE


def effective_sample_size(visited: Tensor) -> float:
    """How many independent masks the visits, (steps, chains, cells), are worth.

    The autocorrelation is pooled over chains and cells about their common mean, so chains that
    are stuck apart count once each. It is summed up to its first negative value.
    """
    n_steps, n_chains = visited.shape[:2]
    mean = sum(chain.sum(0) for chain in visited.unbind(1)) / (n_steps * n_chains)
    power = torch.zeros(n_steps + 1)
    for chain in visited.unbind(1):
        power += torch.fft.rfft(chain.float() - mean, n=2 * n_steps, dim=0).abs().square().sum(1)
    covariance = torch.fft.irfft(power, n=2 * n_steps)[:n_steps]
    if covariance[0] <= 0:
        return 1.0
    correlation = covariance[1:] / covariance[0]
    positive = (correlation > 0).cumprod(0)
    return n_steps * n_chains / float(1 + 2 * (correlation * positive).sum())


def chain_agreement(maps: Tensor) -> float:
    """The correlation between the maps of two halves of the chains."""
    return float(torch.corrcoef(maps[HALVES].flatten(1))[0, 1].nan_to_num(0.0))
