"""Figures that say how far a sampled map can be trusted."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .chains import Trace
from .evidence import HALVES

LOWEST_AGREEMENT = 0.3
LOWEST_ACCEPTANCE = 0.02
LOWEST_SAMPLE_SIZE = 20.0
DISAGREEMENT = (
    f"The chains disagree about the map (chain_agreement is under {LOWEST_AGREEMENT}), so much of "
    "it is sampling noise. Raise n_samples, or use a coarser grid."
)
POOR_MIXING = (
    f"The chains hardly moved (acceptance_rate is under {LOWEST_ACCEPTANCE}, or "
    f"effective_sample_size under {LOWEST_SAMPLE_SIZE:g}), so the map rests on few masks. Raise "
    "n_samples or epsilon, or use preset='fast'."
)


def acceptance_rate(traces: Sequence[Trace]) -> float:
    """Among the proposals after burn-in that differed from their chain's state."""
    tried = sum(int(trace.fresh[trace.burn_in :].sum()) for trace in traces)
    return sum(int(trace.recorded.sum()) for trace in traces) / max(tried, 1)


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
