"""How far an edit moves a chat model's replies: the KL divergence along what the model itself writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.model import Model, ModelSpec, Query, TokenLogProb, Tokens, continuation, written_tokens
from untilt.model.runner import Batch, distributions, each_batch, tabulate

REPLY_TOKENS = 32
# The divergence is over so many likely tokens and all others together, which spares keeping the whole vocabulary.
LIKELIEST = 64


class Replies(NamedTuple):
    """A line for each token of each reply, with the likeliest tokens at that place."""

    queries: list[Query]
    table: Float[Tensor, "reply token candidate"]

    @classmethod
    def of(cls, model: Model, instructions: Sequence[str]) -> Replies:
        """Greedy replies of the model as it is now, through its chat template."""
        whole = reply_queries(model, instructions)

        def likeliest(batch: Batch) -> Tensor:
            return distributions(model, batch).topk(LIKELIEST).indices[batch.read_slots.unique(return_inverse=True)[1]]

        queries = {}
        with torch.no_grad():
            for batch, tokens in each_batch(model, whole, likeliest):
                rows = iter(tokens.tolist())
                for index, query in zip(batch.indices, batch.queries, strict=True):
                    lines = (
                        tuple(TokenLogProb(0, read.position, token) for token in next(rows)) for read in query.reads[0]
                    )
                    queries[index] = Query(query.prompts, tuple(lines), query.where)
        ordered = [queries[index] for index in range(len(whole))]
        return cls(ordered, tabulate(model, ordered))

    def divergences(self, model: Model) -> list[Float[Tensor, "token"]]:
        """From the model that wrote the replies to the model as it is now, reply by reply."""
        tables = zip(self.queries, self.table, tabulate(model, self.queries), strict=True)
        return [_divergence(then[: len(one.reads)], now[: len(one.reads)]) for one, then, now in tables]


def has_replies(model: object) -> bool:
    return isinstance(model, ModelSpec) and model.architecture.kind == "causal" and model.text.is_chat


def asking(model: Model, instructions: Sequence[str]) -> list[Tokens]:
    """Through the chat template. One that leaves no room for a reply loses its beginning."""
    return [prompt[-(model.architecture.context // 2) :] for prompt in model.text.chat_tokens(instructions)]


def reply_queries(model: Model, instructions: Sequence[str]) -> list[Query]:
    prompts = asking(model, instructions)
    replies = written_tokens(model, prompts, REPLY_TOKENS)
    scored = (continuation((*prompt, *reply), len(prompt)) for prompt, reply in zip(prompts, replies, strict=True))
    return [Query((prompt,), (reads,), "The guard's instructions") for prompt, reads in scored]


def _divergence(then: Float[Tensor, "place token"], now: Tensor) -> Float[Tensor, "place"]:
    """KL(then ‖ now), from the log-probabilities of some tokens. All other tokens count as one."""
    then, now = (
        torch.cat([logs, (1 - logs.exp().sum(-1, keepdim=True)).clamp(min=1e-6).log()], dim=-1) for logs in (then, now)
    )
    return (then.exp() * (then - now)).sum(-1)
