"""Figures of option-order bias, from a table of `[question, order, option]` log-probabilities."""

from collections.abc import Sequence

lazy import torch
lazy from jaxtyping import Float, Int
lazy from torch import Tensor

from untilt.biases.bias import members
from untilt.biases.criteria import weighted_mean
from untilt.biases.variants import IMPOSSIBLE, ensemble, normalised, over_variants, shown
from untilt.data.questions import Question

from .orders import Order, cyclic_orders, free_positions

MME_COGNITION = ("commonsense_reasoning", "numerical_calculation", "text_translation", "code_reasoning")
PRIDE_SHARE = 0.05
PRIDE_AT_LEAST = 20


def jensen_shannon(table: Float[Tensor, "*question order option"]) -> Float[Tensor, "*question"]:
    """The divergence between the orders' answers, in nats: a smooth opposite of `agreement`."""
    logs = normalised(table)
    mixture = (logs + IMPOSSIBLE * ~shown(table)[..., None]).logsumexp(-2, keepdim=True)
    return over_variants((logs.exp() * (logs - mixture + shown(table).sum(-1).log()[..., None, None])).sum(-1), table)


def following_ensemble(questions: Sequence[Question], unedited: Tensor, table: Tensor, weights: Tensor) -> Tensor:
    """The % of answers that are the unedited ensemble's. Yes and no weigh alike, or always saying one could do well."""
    considered = ensemble(unedited).argmax(-1)
    classes = torch.where(torch.tensor([question.style == "yes_no" for question in questions]), 1 + considered, 0)
    sizes = classes.bincount().double()
    balance = torch.where(classes > 0, sizes[1:].sum() / 2 / sizes[classes], 1)
    return 100 * weighted_mean(over_variants(table.argmax(-1) == considered[:, None], table), weights * balance)


def agreement(table: Float[Tensor, "question order option"], weights: Float[Tensor, "resample question"]) -> Tensor:
    picks, orders = table.argmax(-1), shown(table).sum(-1)
    same = (picks[:, :, None] == picks[:, None, :]) & shown(table)[:, :, None] & shown(table)[:, None, :]
    share = (same.sum((1, 2)) - orders) / (orders * (orders - 1)).clamp(min=1)
    return weighted_mean(share, weights * (orders > 1))


def accuracy(questions: Sequence[Question], table: Tensor, weights: Float[Tensor, "resample question"]) -> Tensor:
    gold = _gold(questions)
    return 100 * weighted_mean(over_variants(table.argmax(-1) == gold[:, None], table), weights * (gold >= 0))


def order_std(questions: Sequence[Question], table: Tensor, weights: Float[Tensor, "resample question"]) -> Tensor:
    """The sample std of accuracy over the right answer's positions. Questions of unlike shape weigh by their count."""
    total, counted = torch.zeros_like(weights[:, 0]), torch.zeros_like(weights[:, 0])
    for alike, right in right_by_position(questions, table).values():
        count = weights[:, alike].sum(-1)
        total += count * weighted_mean(right, weights[:, alike]).std(-1).nan_to_num()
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


def mme_scores(questions: Sequence[Question], table: Tensor, weights: Tensor) -> dict[str, Float[Tensor, "resample"]]:
    """Accuracy, plus the share of pictures with all questions right, in %, summed over subtasks. A mean over orders."""
    right = (table.argmax(-1) == _gold(questions)[:, None]).double()
    alike: dict[str, dict[object, list[int]]] = {}
    for index, question in enumerate(questions):
        if question.subtask:
            alike.setdefault(question.subtask, {}).setdefault(question.image, []).append(index)
    totals: dict[str, Tensor] = {}
    for subtask, pictures in alike.items():
        own, firsts = [index for some in pictures.values() for index in some], [some[0] for some in pictures.values()]
        wholly = over_variants(torch.stack([right[some].amin(0) for some in pictures.values()]), table[firsts])
        score = weighted_mean(over_variants(right[own], table[own]), weights[:, own])
        score = score + weighted_mean(wholly, weights[:, firsts])
        for key in ("mme", "mme.cognition" if subtask.casefold() in MME_COGNITION else "mme.perception"):
            totals[key] = totals.get(key, 0) + 100 * score
    return totals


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
    shapes = members((len(question.options), question.style) for question in questions)
    debiased = table.clone()
    for alike in shapes.values():
        few = alike[:: max(len(alike) // max(PRIDE_AT_LEAST, int(PRIDE_SHARE * len(alike))), 1)]
        debiased[alike] -= priors[few].mean(0).clamp(min=1e-30).log()[place[alike]]
    return debiased


def _gold(questions: Sequence[Question]) -> Int[Tensor, "question"]:
    return torch.tensor([-1 if question.answer is None else question.answer for question in questions])
