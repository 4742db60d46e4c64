"""MEMIT (Meng et al., 2023): many requests at once, spread over several MLPs."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from untilt.model import RESID_POST

from .method import PAPER, RankOne
from .paper import Paper
from .values import Descent

# Damage falls quickly with the number of layers, but enough must be left above to make a meaning of the new values.
SPREAD_OVER, DEPTH = 12, 0.65


class Memit(RankOne):
    """Low-rank updates of several MLPs, weighed against general text."""

    # The damage of many edits adds up, so each is gentler.
    towards_an_answer = Descent(steps=12, learning_rate=0.2, decay=1.2, turns=3)
    paper = Paper((13 / 48, 17 / 48), RESID_POST, clamp=0.75, one_at_a_time=False)  # its layers in GPT-2 XL
    paper_settings = PAPER | {"prefixes": 5, "general_weight": 20_000}
    method: Literal["memit"] = "memit"
    layers: list[NonNegativeInt] | None = Field(None, min_length=1)
    """The layers whose MLPs are edited. By default, up to twelve that causal tracing finds."""
    general_weight: NonNegativeFloat = 400
    """How many tokens of general text one request is weighed against: the paper's λ. With 0, each is met exactly."""

    def _named_layers(self) -> list[int] | None:
        return sorted(set(self.layers)) if self.layers else None

    def _default_layers(self, carrying: int) -> list[int]:
        last = round(DEPTH * carrying)
        # The first layer's keys know only the subject's last token, and not the subject.
        first = max(last + 1 - SPREAD_OVER, min(last, 1))
        return list(range(first, last + 1))

    def _general_weight(self) -> float:
        return self.general_weight
