"""Bootstrap intervals. A resample is a row of weights, so that all are computed at once."""

from collections.abc import Callable, Hashable, Sequence

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

RESAMPLES = 1000
MAX_WEIGHTS = 2**22


def resampled[Key](
    figures: Callable[[Float[Tensor, "resample example"]], dict[Key, Tensor]], clusters: Sequence[Hashable]
) -> dict[Key, Tensor]:
    """Each figure on the data as it is, in row 0, and then on each resample.

    Whole clusters are drawn. The draws depend on nothing else, so subtracting two results gives a paired bootstrap.
    """
    numbers = {cluster: number for number, cluster in enumerate(dict.fromkeys(clusters))}
    members, generator = torch.tensor([numbers[cluster] for cluster in clusters]), torch.Generator().manual_seed(0)
    parts = [figures(torch.ones(1, len(members), dtype=torch.float64))]
    for rows in torch.arange(RESAMPLES).split(max(MAX_WEIGHTS // len(members), 1)):
        drawn = torch.randint(len(numbers), (len(rows), len(numbers)), generator=generator)
        weights = torch.zeros(drawn.shape, dtype=torch.float64)
        parts.append(figures(weights.scatter_add_(1, drawn, torch.ones_like(weights))[:, members]))
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def interval(draws: Float[Tensor, "resample ..."]) -> Float[Tensor, "2 ..."]:
    """The central 95%. A resample that happens to miss a whole group has no figure, and is passed over."""
    return draws[1:].nanquantile(draws.new_tensor([0.025, 0.975]), dim=0)
