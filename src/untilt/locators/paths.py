"""Path patching (Wang et al., 2022): what one head does to a bias by way of one other, and by no other path."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Literal

from pydantic import Field, PositiveInt
lazy import pandas
lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.biases import TokenBias
from untilt.errors import InputError
from untilt.model import ATTN_OUT, RESID_POST, RESID_PRE, Head, HeadName, Layout, Model, Z, point
from untilt.model.cache import before_and
from untilt.model.runner import Batch, Replay, Streams, activations, by_example
from untilt.model.stream import is_additive
from untilt.report.drawable import Drawable
from untilt.report.wording import Report
from untilt.settings import Settings

from .parts import Part, knock_out
from .patching import from_donors, query_pairs
from .scan import Scan

OUTPUT = "output"
LEADERS, PATH_TOKENS = 2, 256

type Receiver = Head | str


class _Options(Settings):
    receivers: list[Literal["output"] | HeadName] = Field(min_length=1)
    senders: list[HeadName] | None = Field(None, min_length=1)
    into: Literal["q", "k", "v", "all"] = "all"
    examples: PositiveInt | None = None


class Paths(Drawable):
    """`found[receiver]` is `[layer, head]`: the bias that goes when that head's path to it carries the counterfactual.

    It is NaN where there is no such path, or it was not tried. `unedited` has the same without the applied edit.
    """

    def __init__(self, found: dict[str, dict[Receiver, Float[Tensor, "layer head"]]]) -> None:
        self._found, self.effects, self.unedited = found, [*found.values()][-1], next(iter(found.values()))

    def __getitem__(self, receiver: Any) -> Float[Tensor, "layer head"]:
        return self.effects[_Options.parse({"receivers": [receiver]}).receivers[0]]

    def to_frame(self) -> pandas.DataFrame:
        """A row for each path, the strongest first."""
        rows: list[dict[str, Any]] = [
            {"sender": str(Head(*at)), "receiver": str(receiver), "effect": float(own[*at])}
            for receiver, own in self.effects.items()
            for at in own.isfinite().nonzero().tolist()
        ]
        return pandas.DataFrame(sorted(rows, key=lambda row: -row["effect"]))

    def to_json(self) -> Report:
        grids = [
            {
                "title": f"Paths into {'the output' if receiver == OUTPUT else f'head {receiver}'}",
                "caption": "The bias that goes when this path alone carries the counterfactual. Red carries the bias.",
                "x": "sender's layer",
                "y": "head",
                "columns": [*map(str, range(len(own)))],
                "rows": [*map(str, range(own.shape[1]))],
                "diverging": True,
                "panels": {when: {"values": _listed(found[receiver].T)} for when, found in self._found.items()},
            }
            for receiver, own in self.effects.items()
        ]
        leaders = self.to_frame().head(3).itertuples()
        named = ", ".join(f"{one.sender} → {one.receiver} ({one.effect:+.3g})" for one in leaders)
        return {"summary": f"The paths that carry the most bias: {named}.", "grids": grids}


def path_patching(model: Any, bias: TokenBias, receivers: Scan | Iterable[Any] | str, **options: Any) -> Paths:
    """Gives one receiver what one sender writes on the counterfactual. All else reads the sender as it was.

    Args:
        receivers: Heads, as in `["10.9"]`, and `"output"`; or what `locate` found, of which two leaders are taken.
        options: `senders` are by default all earlier heads. `into` is `q`, `k`, `v` or `all` of a receiver's inputs.
            `examples` is by default 32.
    """
    named: Any = receivers.top_heads(LEADERS) if isinstance(receivers, Scan) else receivers
    chosen = _Options.parse({"receivers": [named] if isinstance(named, str | Head) else list(named), **options})
    target = Model.required(bias.ready(model), "path_patching")
    layers, heads = target.architecture.n_layers, target.architecture.n_heads
    for head in (*chosen.receivers, *(chosen.senders or ())):
        if head != OUTPUT:
            target.architecture.check_head(*head)
    every = chosen.senders or [Head(layer, head) for layer in range(layers) for head in range(heads)]
    senders = {to: [one for one in every if one.layer < _layer(target, to)] for to in chosen.receivers}
    if lonely := [to for to, own in senders.items() if not own]:
        raise InputError(f"No sender stands before head {lonely[0]}.")
    if not is_additive(target, 0):
        raise InputError(
            f"In {target.class_name} a head does not add directly to the stream, so it has no single paths."
        )
    few = bias.for_fitting().affordable(target, PATH_TOKENS, 0, chosen.examples)

    def look() -> dict[Receiver, Tensor]:
        levels = iter(few.level_of(_scores(target, few, senders, chosen.into)).tolist())
        clean, found = next(levels), {to: torch.full((layers, heads), torch.nan) for to in senders}
        for to, own in senders.items():
            for sender in own:
                found[to][sender] = clean - next(levels)
        return found  # type: ignore[return-value]

    return Paths(before_and(target, look(), look))


def _layer(model: Model, receiver: Any) -> int:
    return model.architecture.n_layers if receiver == OUTPUT else receiver.layer


def _scores(
    model: Model, bias: TokenBias, senders: dict[Any, list[Head]], into: str
) -> Float[Tensor, "example 1+path"]:
    queries, donors = query_pairs(model, bias)
    distinct, last = sorted({one for own in senders.values() for one in own}), model.architecture.n_layers - 1

    def work(batch: Batch) -> Tensor:
        passes = _OneLayer(model, batch)
        substitute = from_donors(model, batch, donors, model.architecture.points(Z))
        writes = {
            one: passes.read(one.layer, ATTN_OUT, knock_out(model, [[Part("head", *one)]], substitute))
            - passes.clean[point(one.layer, ATTN_OUT)]
            for one in distinct
        }
        resumed = {to: min(_layer(model, to), last) for to in senders}
        normalise = bias.needs_normalising(batch)
        replay = Replay(model, batch, normalise=normalise, resume_layers=[*resumed.values()], tails=False)
        tables = [replay.clean[None]]
        for to, own in senders.items():
            if to == OUTPUT:
                hooks = {point(last, RESID_POST): partial(_plus, torch.stack([writes[one] for one in own]))}
            else:
                heads = torch.stack([passes.received(to, writes[one], into) for one in own])
                hooks = {point(to.layer, Z): partial(_with_head, to.head, heads)}
            tables.append(replay.rerun(hooks, len(own), layer=resumed[to]))
        return bias.scores(torch.cat(tables)).T

    return by_example(model, queries, work, label="Patching paths", apart="examples")


class _OneLayer:
    """Runs single layers of one batch again."""

    def __init__(self, model: Model, batch: Batch) -> None:
        self.model, self.batch, self._streams = model, batch, Streams(model)
        with self._streams.keeping(range(model.architecture.n_layers)):
            self.clean = activations(model, batch, model.architecture.points(ATTN_OUT))

    def read(self, layer: int, site: str, hooks: Any) -> Float[Tensor, "slot ..."]:
        with self._streams.resumed_at(layer), self.model.hooked(hooks):
            return activations(self.model, self.batch, [point(layer, site)])[point(layer, site)]

    def received(self, head: Head, write: Float[Tensor, "slot width"], into: str) -> Float[Tensor, "slot d_head"]:
        """The head's output when `write` is added to what it reads."""
        hooks, kept = {point(head.layer, RESID_PRE): partial(_plus, write[None])}, list[Tensor]()
        if into == "all":
            return self.read(head.layer, Z, hooks)[:, head.head]
        module, columns = self.model.projection(head.layer, into)

        def swap(_: Any, __: Any, output: Tensor) -> None:
            """The first pass gives the projection, and the second takes only that from it."""
            if kept:
                output[..., columns] = kept[0]
            kept.append(output[..., columns].clone())

        with module.register_forward_hook(swap):
            self.read(head.layer, Z, hooks)
            return self.read(head.layer, Z, {})[:, head.head]


def _plus(writes: Float[Tensor, "variant slot width"], stream: Tensor, layout: Layout) -> Tensor:
    return stream + writes.to(stream.device)[layout.variant, layout.source]


def _with_head(head: int, outputs: Float[Tensor, "variant slot d_head"], heads: Tensor, layout: Layout) -> Tensor:
    return heads.select_scatter(outputs.to(heads.device)[layout.variant, layout.source], 2, head)


def _listed(values: Float[Tensor, "row column"]) -> list[Sequence[float | None]]:
    return [[None if value != value else value for value in row] for row in values.tolist()]
