"""Ablates many heads part of the way. The bias falls in step with a head's share, and the damage with its square."""

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.locators.effects import Experiment, loss_rises
from untilt.locators.parts import all_parts
from untilt.locators.scan import VERIFIED, estimated_effects
from untilt.methods.optimising import minimise
from untilt.model import Head
from untilt.verify.guard import Guard

# The share of the bias that one nat of damage is worth, from dear to cheap.
PRICES = tuple(2 ** (9 - step / 6) for step in range(63))
# A smaller share changes next to nothing, and only lengthens the list.
MIN_SHARE = 0.05


def share_path(experiment: Experiment, guard: Guard) -> list[dict[Head, float]]:
    """The best shares of the leading heads at each price of damage, from the gentlest edit to the strongest."""
    heads = all_parts(experiment.model.architecture, "head")
    order = estimated_effects(experiment, experiment.screened("Screening heads")).argsort(descending=True, stable=True)
    sets = [[heads[index]] for index in order[:VERIFIED].tolist()]
    scores = experiment.exact(sets, "Ablating the leaders").double()
    rises = loss_rises(experiment.model, guard, sets, experiment.substitution, label="Weighing what each costs")
    shares = _cheapest(experiment, scores, rises.double())
    names = [Head(part.layer, part.head or 0) for [part] in sets]
    path = (
        {head: round(share, 2) for head, share in zip(names, row, strict=True) if share >= MIN_SHARE}
        for row in shares.tolist()
    )
    return list({tuple(chosen.items()): chosen for chosen in path if chosen}.values())


def _cheapest(
    experiment: Experiment, scores: Float[Tensor, "example 1+head"], rises: Float[Tensor, "head token"]
) -> Float[Tensor, "price head"]:
    """Heads' effects add up example by example and token by token, so those that do one job are not counted twice."""
    clean, effects = scores[:, :1], scores[:, 1:] - scores[:, :1]
    original = experiment.bias.level_of(clean).clamp(min=1e-12)
    # Half the mean square of the rises estimates the KL divergence.
    damage = rises @ rises.T / (2 * rises.shape[1])
    prices = torch.tensor(PRICES, dtype=torch.float64)

    def loss(shares: Float[Tensor, "price head"]) -> Tensor:
        left = experiment.bias.level_of(clean + effects @ shares.T) / original
        return (left + prices * ((shares @ damage) * shares).sum(-1)).sum()

    return minimise(loss, prices.new_zeros(len(prices), len(rises)), bounds=(0, 1))
