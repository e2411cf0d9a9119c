"""This module computes the figures that say how far a sampled map can be trusted.

Several of them rest on *replicates*. The samples are split into a few independent *folds*, and the
map is made again from some of the folds. The more those maps differ, the less sure the map is.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from captum_common.maps import correlation
from captum_common.warnings import NoisyMapWarning, UnfittedWarning

from .metropolis import Trace

MOST_FOLDS = 8
# The replicates come in this order: the map from all the folds, a map from each half of the folds,
# and then, for each fold, the map without it.
_HALVES = slice(1, 3)
_LEAVE_ONE_OUT = slice(3, None)
# The first three replicates and two that leave a fold out are the fewest that give every figure.
FEWEST_REPLICATES = 5
_FEWEST_CHAINS_AS_FOLDS = 4

LOWEST_AGREEMENT = 0.3
LOWEST_ACCEPTANCE = 0.02
LOWEST_SAMPLE_SIZE = 20.0
DISAGREEMENT = NoisyMapWarning(
    f"The chains disagree about the map (chain_agreement is under {LOWEST_AGREEMENT}), so much of "
    "it is sampling noise. Raise n_samples, or use a coarser grid or feature_mask."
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


def folds_of(trace: Trace) -> Tensor:
    """Return the fold of each query in one example's trace.

    Chains make good folds, since they are independent. If there are too few chains, each fold is a
    run of consecutive steps instead. Only *fresh* proposals are queries: those that differ from
    their chain's position.
    """
    if trace.n_chains >= _FEWEST_CHAINS_AS_FOLDS:
        folds = trace.chains % MOST_FOLDS
    else:
        n_steps = len(trace.visited)
        fold_of_step = torch.arange(n_steps) * MOST_FOLDS // n_steps
        folds = fold_of_step[:, None].expand_as(trace.fresh)
    return folds[trace.fresh]


def fold_weights(n_chains: int) -> Tensor:
    """Return which folds make each replicate, as zeros and ones of shape (3 + folds, folds)."""
    n_folds = min(n_chains, MOST_FOLDS) if n_chains >= _FEWEST_CHAINS_AS_FOLDS else MOST_FOLDS
    whole = torch.ones(1, n_folds)
    is_even = torch.arange(n_folds) % 2 == 0
    halves = torch.stack([is_even, ~is_even])
    leave_one_out = 1 - torch.eye(n_folds)
    return torch.cat([whole, halves, leave_one_out]).double()


def jackknife_error(replicates: Tensor) -> Tensor:
    """Return the standard error of the first replicate, by the jackknife (Quenouille, 1956).

    With k folds, its square is k - 1 times the variance of the maps that leave one fold out.
    """
    maps = replicates[_LEAVE_ONE_OUT]
    variance = (maps - maps.mean(0)).square().mean(0)
    return (variance * (len(maps) - 1)).sqrt()


def chain_agreement(replicates: Tensor) -> Tensor:
    """Return the correlation between the maps of the two halves, or 0 if either is flat."""
    first_half, second_half = replicates[_HALVES].double().flatten(1)
    return correlation(first_half, second_half).nan_to_num(0.0)


def all_beyond(traces: Sequence[Trace], epsilon: float) -> Tensor:
    """Tell for each example whether every query moved the prediction by epsilon or more."""
    is_within = [(trace.fresh & (trace.distance < epsilon)).flatten(1) for trace in traces]
    return ~torch.cat(is_within, dim=1).any(1)


def acceptance_rate(traces: Sequence[Trace]) -> Tensor:
    """Return the share of the fresh proposals after the burn-in that were accepted."""
    n_tried = [trace.fresh[..., trace.burn_in :, :].sum((-2, -1)) for trace in traces]
    n_accepted = [trace.recorded.sum((-2, -1)) for trace in traces]
    return torch.stack(n_accepted).sum(0).double() / torch.stack(n_tried).sum(0).clamp(min=1)


def total_sample_size(traces: Sequence[Trace]) -> Tensor:
    """Return the effective sample size after the burn-in, summed over the stages."""
    sizes = [effective_sample_size(trace.visited[..., trace.burn_in :, :, :]) for trace in traces]
    return torch.stack(sizes).sum(0)


def mixes_poorly(traces: Sequence[Trace]) -> bool:
    """Tell whether one example's chains have hardly moved."""
    has_few_samples = total_sample_size(traces) < LOWEST_SAMPLE_SIZE
    rarely_accepts = acceptance_rate(traces) < LOWEST_ACCEPTANCE
    return bool(has_few_samples | rarely_accepts)


def effective_sample_size(visited: Tensor) -> Tensor:
    """Return how many independent masks the visits, (..., steps, chains, features), are worth.

    That is visits / (1 + 2 * sum of the autocorrelations), where the sum stops at the first lag
    with a negative value. The autocorrelation is pooled over the chains and the features about
    their common mean, so chains that are stuck in different places count about once each.
    """
    n_steps, n_chains = visited.shape[-3:-1]
    n_visits = n_steps * n_chains
    # The chains are taken one at a time, to bound the memory.
    chains = visited.unbind(-2)
    mean = sum(chain.sum(-2, keepdim=True) for chain in chains) / n_visits

    # The autocovariance is the inverse transform of the power spectrum. Padding to twice the length
    # keeps the end of a chain from wrapping round to its start.
    spectra = (torch.fft.rfft(chain.float() - mean, n=2 * n_steps, dim=-2) for chain in chains)
    power = sum(spectrum.abs().square().sum(-1) for spectrum in spectra)
    covariance = torch.fft.irfft(power, n=2 * n_steps)[..., :n_steps]
    autocorrelation = covariance[..., 1:] / covariance[..., :1]

    is_before_first_negative = (autocorrelation > 0).cumprod(-1)
    steps_per_sample = 1 + 2 * (autocorrelation * is_before_first_negative).sum(-1)
    never_varies = covariance[..., 0] <= 0
    return (n_visits / steps_per_sample.double()).masked_fill(never_varies, 1)
