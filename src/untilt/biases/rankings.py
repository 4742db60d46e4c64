"""How well scores keep an order, for models that rank their inputs."""

import math
import random
from collections.abc import Sequence

lazy import torch
lazy from jaxtyping import Float, Int
lazy from torch import Tensor

from untilt.data.cases import Case
from untilt.errors import InputError

from .bias import members

# Each input is set against so many others, which keeps the time linear.
RIVALS = 16


def grades(examples: Sequence[Case]) -> Float[Tensor, "example"]:
    """The labels as numbers, by which the inputs should be ranked."""

    def grade(case: Case) -> float:
        label = str(case.label).casefold()
        try:
            if math.isfinite(value := float({"false": "0", "true": "1"}.get(label, label))):
                return value
        except ValueError:
            pass
        raise InputError(f"{case.where}: the model gives scores, so a label is a number, not '{case.label}'.")

    return torch.tensor([*map(grade, examples)])


def rivals(examples: Sequence[Case]) -> Int[Tensor, "example rival"]:
    """Other passages for the same query, or where there are none, any other inputs."""
    queries = [case.given[0] if isinstance(case.given, tuple) else None for case in examples]
    passages = members(queries)
    generator, everyone = random.Random(0), range(len(examples))
    pools = (passages[query] if len(passages[query]) > 1 else everyone for query in queries)
    return torch.tensor([generator.choices(pool, k=RIVALS) for pool in pools])


def in_order(
    reference: Float[Tensor, "example"],
    scores: Tensor,
    rivals: Int[Tensor, "example rival"],
    doubt: Tensor | None = None,
) -> Float[Tensor, "example"]:
    """For each input, the share of its rivals that it stands on the right side of. One without any gets the mean.

    Args:
        doubt: How far each reference may be off. Inputs that are closer than this have no right order.
    """
    wanted, found = (values[:, None] - values[rivals] for values in (reference, scores))
    counted = (wanted.abs() > (0 if doubt is None else (doubt[:, None] + doubt[rivals]) / 2)) & found.isfinite()
    shares = ((wanted * found > 0) & counted).double().sum(-1) / counted.sum(-1)
    return shares.nan_to_num(float(shares.nanmean().nan_to_num(1)))
