"""Figures of option-order bias, from a table of `[question, order, option]` log-probabilities."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from untilt.biases.criteria import weighted_mean
from untilt.biases.option_orders import Order, cyclic_orders, free_positions
from untilt.data.questions import Question
from untilt.deferred import torch

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int
    from torch import Tensor

# Stands in for minus infinity where gradients must stay finite.
IMPOSSIBLE = -1e4
PRIDE_SHARE = 0.05
PRIDE_AT_LEAST = 20


def shown(table: Float[Tensor, "*question order option"]) -> Bool[Tensor, "*question order"]:
    return table[..., 0].isfinite()


def among_options(table: Float[Tensor, "*question order option"]) -> Float[Tensor, "*question order option"]:
    """Log-probabilities, given that the model answers with one of the options."""
    return table.clamp(min=IMPOSSIBLE).log_softmax(-1)


def over_orders(values: Float[Tensor, "*question order"], table: Tensor) -> Float[Tensor, "*question"]:
    return (values * shown(table)).sum(-1) / shown(table).sum(-1)


def answer_mass(table: Float[Tensor, "question order option"]) -> Float[Tensor, "question"]:
    return over_orders(table.exp().sum(-1), table)


def ensemble(table: Float[Tensor, "*question order option"]) -> Float[Tensor, "*question option"]:
    """Each option's mean log-probability over the orders."""
    return (among_options(table) * shown(table)[..., None]).sum(-2) / shown(table).sum(-1, keepdim=True)


def disagreement(table: Float[Tensor, "*question order option"]) -> Float[Tensor, "*question"]:
    """The Jensen-Shannon divergence between the orders' answers, in nats: a smooth opposite of `agreement`."""
    logs = among_options(table)
    mixture = (logs + IMPOSSIBLE * ~shown(table)[..., None]).logsumexp(-2, keepdim=True)
    mixture = mixture - shown(table).sum(-1).log()[..., None, None]
    return over_orders((logs.exp() * (logs - mixture)).sum(-1), table)


def preferences_and_leans(
    table: Float[Tensor, "question order option"],
) -> tuple[Float[Tensor, "question option"], Float[Tensor, "question order option"]]:
    """Centred log-probabilities, as the part that all orders share and the part that each order adds."""
    real = table.isfinite()
    logs = torch.where(real, table, 0)
    centred = (logs - logs.sum(-1, keepdim=True) / real.sum(-1, keepdim=True).clamp(min=1)) * real
    preferences = centred.sum(1) / shown(table).sum(-1, keepdim=True)
    return preferences, (centred - preferences[:, None]) * real


def following_ensemble(questions: Sequence[Question], unedited: Tensor, table: Tensor, weights: Tensor) -> Tensor:
    """The % of answers that are the unedited ensemble's. Yes and no weigh alike, or always saying one could do well."""
    considered = ensemble(unedited).argmax(-1)
    classes = torch.where(torch.tensor([question.style == "yes_no" for question in questions]), 1 + considered, 0)
    sizes = classes.bincount().double()
    balance = torch.where(classes > 0, sizes[1:].sum() / 2 / sizes[classes], 1)
    return 100 * weighted_mean(over_orders(table.argmax(-1) == considered[:, None], table), weights * balance)


def agreement(table: Float[Tensor, "question order option"], weights: Float[Tensor, "resample question"]) -> Tensor:
    picks, orders = table.argmax(-1), shown(table).sum(-1)
    same = (picks[:, :, None] == picks[:, None, :]) & shown(table)[:, :, None] & shown(table)[:, None, :]
    share = (same.sum((1, 2)) - orders) / (orders * (orders - 1)).clamp(min=1)
    return weighted_mean(share, weights * (orders > 1))


def accuracy(questions: Sequence[Question], table: Tensor, weights: Float[Tensor, "resample question"]) -> Tensor:
    gold = _gold(questions)
    return 100 * weighted_mean(over_orders(table.argmax(-1) == gold[:, None], table), weights * (gold >= 0))


def order_std(questions: Sequence[Question], table: Tensor, weights: Float[Tensor, "resample question"]) -> Tensor:
    """The sample std of accuracy over the right answer's positions. Questions of unlike shape weigh by their count."""
    total, counted = torch.zeros_like(weights[:, 0]), torch.zeros_like(weights[:, 0])
    for members, right in right_by_position(questions, table).values():
        count = weights[:, members].sum(-1)
        total += count * weighted_mean(right, weights[:, members]).std(-1).nan_to_num()
        counted += count
    return total / counted


def right_by_position(
    questions: Sequence[Question], table: Float[Tensor, "question order option"]
) -> dict[Order, tuple[list[int], Float[Tensor, "member position"]]]:
    """For each set of positions that a right answer moves through: the questions, and where they were answered well."""
    right = (table.argmax(-1) == _gold(questions)[:, None]).double()
    shapes: dict[Order, dict[int, Tensor]] = {}
    for index, question in enumerate(questions):
        free = free_positions(question)
        if question.answer in free and len(free) > 1:
            orders = cyclic_orders(question)
            lines = sorted(range(len(orders)), key=lambda line: orders[line].index(question.answer))
            shapes.setdefault(free, {})[index] = right[index, lines].view(len(free), -1).mean(-1)  # over the views
    return {free: ([*own], torch.stack([*own.values()])) for free, own in shapes.items()}


def mme_score(questions: Sequence[Question], table: Tensor, weights: Float[Tensor, "resample question"]) -> Tensor:
    """Accuracy, plus the share of pictures with all questions right, in %, summed over subtasks. A mean over orders."""
    right = (table.argmax(-1) == _gold(questions)[:, None]).double()
    members: dict[str, dict[object, list[int]]] = {}
    for index, question in enumerate(questions):
        if question.subtask:
            members.setdefault(question.subtask, {}).setdefault(question.image, []).append(index)
    total = torch.zeros_like(weights[:, 0])
    for pictures in members.values():
        own, firsts = [index for some in pictures.values() for index in some], [some[0] for some in pictures.values()]
        wholly = over_orders(torch.stack([right[some].amin(0) for some in pictures.values()]), table[firsts])
        total += weighted_mean(over_orders(right[own], table[own]), weights[:, own]) + weighted_mean(
            wholly, weights[:, firsts]
        )
    return 100 * total


def positions(questions: Sequence[Question], table: Tensor) -> Int[Tensor, "question order option"]:
    """Where each option stands in each order."""
    _, lines, cells = table.shape
    places = []
    for question in questions:
        orders = [(*order, *range(len(order), cells)) for order in cyclic_orders(question)]
        places.append(orders + orders[:1] * (lines - len(orders)))
    return torch.tensor(places).argsort(-1)


def ensemble_table(table: Float[Tensor, "question order option"]) -> Float[Tensor, "question order option"]:
    return torch.where(table.isfinite(), ensemble(table)[:, None], -torch.inf)


def pride_table(questions: Sequence[Question], table: Float[Tensor, "question order option"]) -> Tensor:
    """PriDe (Zheng et al., 2024): divides by a prior over positions, which a few questions estimate without labels."""
    place = positions(questions, table)
    priors = ensemble(table.gather(2, place.argsort(-1))).softmax(-1)
    shapes: dict[tuple[int, str], list[int]] = {}
    for index, question in enumerate(questions):
        shapes.setdefault((len(question.options), question.style), []).append(index)
    debiased = table.clone()
    for members in shapes.values():
        few = members[:: max(len(members) // max(PRIDE_AT_LEAST, int(PRIDE_SHARE * len(members))), 1)]
        debiased[members] -= priors[few].mean(0).clamp(min=1e-30).log()[place[members]]
    return debiased


def _gold(questions: Sequence[Question]) -> Int[Tensor, "question"]:
    return torch.tensor([-1 if question.answer is None else question.answer for question in questions])
