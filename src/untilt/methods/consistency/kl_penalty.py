"""Keeps a model close to its unedited self on general text, and in its replies, while an edit is trained."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import cycle

from untilt.deferred import Float, Tensor, torch
from untilt.model import Model
from untilt.model.runner import distributions, make_batch
from untilt.verify.guard import Guard
from untilt.verify.replies import has_replies, reply_queries

TEXT_TOKENS = 65536
# Perplexity rises by about the KL divergence. Other text drifts more than the text trained on, so aim well below.
SHARE_OF_LIMIT = 0.5
FIRST_WEIGHT = 4.0
WEIGHT_RANGE = (0.5, 100.0)
ADAPTATION = 0.1


class KLPenalty:
    """A KL penalty whose weight rises while the divergence is above what the guard can bear, and falls below it."""

    def __init__(self, model: Model, guard: Guard) -> None:
        self.model, self.weight = model, FIRST_WEIGHT
        limit = guard.max_perplexity_increase
        self.target = math.inf if limit is None else SHARE_OF_LIMIT * math.log1p(limit)
        self._sources = [cycle(guard.queries(model, "fit", TEXT_TOKENS))]
        if guard.reply_limit is not None and has_replies(model):
            with model.unedited():
                self._sources.append(cycle(reply_queries(model, guard.asked("fit"))))

    def added_to(self, own: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[Tensor]:
        """The task's gradients and the penalty's, cut to the same length: one odd token can make them huge."""
        with torch.enable_grad():
            divergence = self._divergence()
            gradients = torch.autograd.grad(self.weight * divergence, parameters)
        excess = min(float(divergence.detach()) / max(self.target, 1e-9) - 1, 1)
        self.weight = min(max(self.weight * math.exp(ADAPTATION * excess), WEIGHT_RANGE[0]), WEIGHT_RANGE[1])
        task, penalty = (float(torch.nn.utils.get_total_norm(one)) for one in (own, gradients))
        return [one + min(task / max(penalty, 1e-30), 1) * more for one, more in zip(own, gradients, strict=True)]

    def _divergence(self) -> Float[Tensor, ""]:
        batch = make_batch(self.model, list(enumerate(map(next, self._sources))))
        with torch.no_grad(), self.model.unedited():
            unedited = distributions(self.model, batch)
        return torch.nn.functional.kl_div(
            distributions(self.model, batch), unedited, reduction="batchmean", log_target=True
        )
