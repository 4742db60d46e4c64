"""How far an edit moves a chat model's replies: the KL divergence along what the model itself writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from untilt.deferred import torch
from untilt.model.generation import written_tokens
from untilt.model.model import Model, Outline
from untilt.model.packing import Batch
from untilt.model.passes import distributions
from untilt.model.probes import Probe, Read, continuation
from untilt.model.runner import each_batch, tabulate
from untilt.model.text import Tokens

if TYPE_CHECKING:
    from jaxtyping import Float
    from torch import Tensor

REPLY_TOKENS = 32
# The divergence is over so many likely tokens and all others together, which spares keeping the whole vocabulary.
LIKELIEST = 64


class Replies(NamedTuple):
    """A line for each token of each reply, with the likeliest tokens at that place."""

    probes: list[Probe]
    table: Float[Tensor, "reply token candidate"]

    @classmethod
    def of(cls, model: Model, instructions: Sequence[str]) -> Replies:
        """Greedy replies of the model as it is now, through its chat template."""
        whole = reply_probes(model, instructions)

        def likeliest(batch: Batch) -> Tensor:
            return distributions(model, batch).topk(LIKELIEST).indices[batch.read_slots.unique(return_inverse=True)[1]]

        probes = {}
        with torch.no_grad():
            for batch, tokens in each_batch(model, whole, likeliest):
                rows = iter(tokens.tolist())
                for index, probe in zip(batch.indices, batch.probes, strict=True):
                    lines = (tuple(Read(0, read.position, token) for token in next(rows)) for read in probe.reads[0])
                    probes[index] = Probe(probe.prompts, tuple(lines), probe.where)
        ordered = [probes[index] for index in range(len(whole))]
        return cls(ordered, tabulate(model, ordered))

    def divergences(self, model: Model) -> list[Float[Tensor, "token"]]:
        """From the model that wrote the replies to the model as it is now, reply by reply."""
        tables = zip(self.probes, self.table, tabulate(model, self.probes), strict=True)
        return [divergence_on_likeliest(then[: len(one.reads)], now[: len(one.reads)]) for one, then, now in tables]


def has_replies(model: object) -> bool:
    return isinstance(model, Outline) and model.architecture.kind == "causal" and model.text.is_chat


def asking(model: Model, instructions: Sequence[str]) -> list[Tokens]:
    """Through the chat template. One that leaves no room for a reply loses its beginning."""
    return [prompt[-(model.architecture.context // 2) :] for prompt in model.text.chat_tokens(instructions)]


def reply_probes(model: Model, instructions: Sequence[str]) -> list[Probe]:
    prompts = asking(model, instructions)
    replies = written_tokens(model, prompts, REPLY_TOKENS)
    scored = (continuation((*prompt, *reply), len(prompt)) for prompt, reply in zip(prompts, replies, strict=True))
    return [Probe((prompt,), (reads,), "The guard's instructions") for prompt, reads in scored]


def divergence_on_likeliest(then: Float[Tensor, "place token"], now: Tensor) -> Float[Tensor, "place"]:
    """KL(then ‖ now), from the log-probabilities of some tokens. All other tokens count as one."""
    then, now = (
        torch.cat([logs, (1 - logs.exp().sum(-1, keepdim=True)).clamp(min=1e-6).log()], dim=-1) for logs in (then, now)
    )
    return (then.exp() * (then - now)).sum(-1)
