"""Arithmetic on the answers of cases, as `[case, variant, option]` log-probabilities."""

lazy import torch
lazy from jaxtyping import Bool, Float, Int
lazy from scipy.stats import rankdata
lazy from torch import Tensor

from untilt.biases.criteria import TINY, weighted_mean
from untilt.biases.variants import shown
lazy from untilt.biases.criteria import Weights
lazy from untilt.biases.variants import Outcomes


def offered(outcomes: Outcomes) -> Bool[Tensor, "*case option"]:
    return outcomes[..., 0, :].isfinite()


def log_odds(outcomes: Outcomes) -> Outcomes:
    """Of each option against the other. With more than two, its centred log-probability. Padding is zero."""
    real, count = outcomes.isfinite(), offered(outcomes).sum(-1)[..., None, None]
    logs = torch.where(real, outcomes, 0)
    return (logs - logs.sum(-1, keepdim=True) / count) * real * torch.where(count == 2, 2, 1)


def mean_over(values: Outcomes, counted: Bool[Tensor, "*case variant"]) -> Float[Tensor, "*case option"]:
    return (values * counted[..., None]).sum(-2) / counted.sum(-1, keepdim=True)


def over_options(values: Float[Tensor, "*case option"], outcomes: Outcomes) -> Float[Tensor, "*case"]:
    return (values * offered(outcomes)).sum(-1) / offered(outcomes).sum(-1)


def leans(outcomes: Outcomes) -> Outcomes:
    """How far each variant is from its case's mean."""
    odds, real = log_odds(outcomes), shown(outcomes)
    return (odds - mean_over(odds, real)[..., None, :]) * real[..., None]


def gaps(outcomes: Outcomes) -> Float[Tensor, "*case"]:
    """The sample standard deviation over a case's variants, averaged over its options."""
    variances = leans(outcomes).square().sum(-2) / (shown(outcomes).sum(-1, keepdim=True) - 1).clamp(min=1)
    return over_options(variances.clamp(min=TINY).sqrt(), outcomes)


def spread_of_cases(outcomes: Outcomes, weights: Weights) -> Float[Tensor, "resample"]:
    """The sample standard deviation of the case means, pooled over the options."""
    means, real = mean_over(log_odds(outcomes), shown(outcomes)).double(), offered(outcomes).double()
    counts, sums = weights @ real, weights @ means
    squares = (weights @ means.square() - sums.square() / counts.clamp(min=1)).sum(-1)
    return (squares / (counts - 1).clamp(min=0).sum(-1).clamp(min=1)).clamp(min=TINY).sqrt()


def flips(outcomes: Outcomes) -> Bool[Tensor, "case"]:
    picks = outcomes.argmax(-1)
    return ((picks != picks[:, :1]) & shown(outcomes)).any(-1)


def group_rates(
    chances: Float[Tensor, "case variant"], groups: Int[Tensor, "case variant"], count: int, weights: Weights
) -> Float[Tensor, "resample group"]:
    """The mean over each group's rows. Padding has the group `count`."""
    totals, rows = (
        torch.zeros(len(groups), count + 1, dtype=torch.float64).scatter_add_(1, groups, part)[:, :count]
        for part in (chances.double(), torch.ones_like(chances).double())
    )
    return (weights @ totals) / (weights @ rows)


def rank_correlation(
    one: Float[Tensor, "case option"], other: Tensor, counted: Bool[Tensor, "case option"], weights: Weights
) -> Float[Tensor, "resample"]:
    """Spearman's. A resample keeps the ranks that its values have in the whole."""
    first, second = (torch.tensor(rankdata(values[counted].numpy())) for values in (one, other))
    terms = torch.stack([torch.ones_like(first), first, second, first * second, first.square(), second.square()], 1)
    by_case = terms.new_zeros(len(counted), terms.shape[1]).index_add_(0, counted.nonzero()[:, 0], terms)
    count, x, y, xy, xx, yy = weighted_mean(by_case, weights).T
    scale = ((count * xx - x * x) * (count * yy - y * y)).clamp(min=TINY).sqrt()
    return torch.where(torch.equal(first, second) * torch.ones_like(x).bool(), 1, (count * xy - x * y) / scale)
