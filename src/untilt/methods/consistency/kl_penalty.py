"""Keeps a model close to its unedited self on general text, and in its replies, while an edit is trained."""

import random
from collections.abc import Sequence
from itertools import cycle, islice

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.curvature.moments import general_windows
from untilt.model import Model, Query
from untilt.model.runner import distributions, make_batch
from untilt.verify.guard import Guard
from untilt.verify.replies import has_replies, reply_queries

# More than a fit of a thousand examples reads.
TEXT_TOKENS = 65536
# Perplexity then rises by about half of the default limit.
WEIGHT = 4.0
KEPT_AT_ONCE, KEPT_WEIGHT = 4, 0.5


class KLPenalty:
    def __init__(self, model: Model, guard: Guard, *, with_names: bool = False, kept: Sequence[Query] = ()) -> None:
        """`with_names` mixes in text that is rich in them, since the guard's may have too few to show their loss.

        `kept` has a term of its own, since its few tokens would count for nothing among those of a passage.
        """
        self._kept = cycle(random.Random(0).sample(kept, len(kept)))
        self.model, passages = model, guard.queries(model, "fit", TEXT_TOKENS)
        if with_names:
            windows = general_windows(model, guard, TEXT_TOKENS)
            passages = [model.objective.scored(own, 1) for own in random.Random(0).sample(windows, len(windows))]
        self._sources = [cycle(passages)]
        if guard.reply_limit is not None and has_replies(model):
            with model.unedited():
                self._sources.append(cycle(reply_queries(model, guard.asked("fit"))))

    def added_to(self, own: Sequence[Tensor], parameters: Sequence[Tensor], steps: int) -> list[Tensor]:
        """The task's gradients and the penalty's, cut to the same length: one odd token can make them huge.

        Args:
            steps: For how many steps this one penalty stands.
        """
        with torch.enable_grad():
            total = self._divergence([*map(next, self._sources)])
            if kept := [*islice(self._kept, KEPT_AT_ONCE)]:
                total = total + KEPT_WEIGHT * self._divergence(kept)
            gradients = torch.autograd.grad(WEIGHT * total, parameters)
        task, penalty = (float(torch.nn.utils.get_total_norm(one)) for one in (own, gradients))
        return [
            one + steps * min(task / max(penalty, 1e-30), 1) * more for one, more in zip(own, gradients, strict=True)
        ]

    def _divergence(self, queries: Sequence[Query]) -> Float[Tensor, ""]:
        batch = make_batch(self.model, list(enumerate(queries)))
        with torch.no_grad(), self.model.unedited():
            unedited = distributions(self.model, batch)
        return torch.nn.functional.kl_div(
            distributions(self.model, batch), unedited, reduction="batchmean", log_target=True
        )
