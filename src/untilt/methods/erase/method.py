"""Concept erasure: takes what tells a bias's groups apart out of the residual stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat
lazy import torch

from untilt.biases import Groups
from untilt.edits.changes import Change, LowRank, Projection, attached
from untilt.errors import InputError
from untilt.methods.limits import Limits
from untilt.methods.method import Fitted, Method, within_guard
from untilt.model import ATTN_OUT, MLP_OUT, MLP_POST, RESID_POST, Model, ModelSpec, point
from untilt.model.stream import is_additive
from untilt.verify.guard import Guard

from .leace import Moments, directions, gather, leace

OWN_TOKENS, GENERAL_TOKENS, HELD_TOKENS = 16384, 2048, 4096
LAYERS_TRIED, MAX_LAYERS = 6, 3


class Erase(Method):
    """Erases the group from the stream where the answer is read, so that no linear probe finds it there."""

    requires = (Groups,)
    method: Literal["erase"] = "erase"
    layers: list[NonNegativeInt] | None = Field(None, min_length=1)
    """Erase after exactly these. By default up to three, where it removes the most bias within the guard."""
    projection: Literal["leace", "orthogonal"] = "leace"
    """`leace` is the least change. `orthogonal` is plain directional ablation, of the differences of the means."""
    at: Literal["weights", "stream"] | None = None
    """`weights` changes matrices that write to the stream, and exports. It is the default where the model allows."""
    damping: PositiveFloat = 0.1
    """Added to the covariance that `leace` whitens by, as a share of its median variance."""

    def check(self, model: ModelSpec, bias: Groups) -> None:
        model.architecture.check_kind("The method erase", "causal", "masked")
        for layer in self.layers or ():
            model.architecture.check_layer(layer)
        if self.at == "weights":
            model.architecture.check_mlps("erase, with `at: weights`,")

    def _fit(self, model: Model, bias: Groups, guard: Guard, seed: int) -> Fitted:
        can_fold = MLP_POST in model.architecture.block_sites and is_additive(model, 0)
        if self.at == "weights" and not can_fold:
            raise InputError(f"In {model.class_name} no matrix adds directly to the stream. Use `at: stream`.")
        method = self.model_copy(update={"at": self.at or ("weights" if can_fold else "stream")})
        if self.layers:
            return Erasers(method, model, bias, guard, seed).fitted(sorted(set(self.layers)))
        rest, held = bias.for_choosing(0.25, seed)
        held = held.affordable(model, HELD_TOKENS, seed)
        chosen = _located(Erasers(method, model, rest, guard, seed), held, guard)
        return chosen._replace(summary=f"{chosen.summary} It was located on {len(held):,} held-out examples.")


class Erasers:
    """Fits layers in rising order, each on the model as the earlier ones leave it."""

    def __init__(self, settings: Erase, model: Model, bias: Groups, guard: Guard, seed: int) -> None:
        self.settings, self.model = settings, model
        self._members = bias.some_members(model, OWN_TOKENS, seed)
        if not torch.cat([own.concepts for own in self._members]).std(0).nan_to_num().any():
            raise InputError("The examples are all of one group, so there is nothing to erase.")
        self._general = model.windows(guard.passages("fit"), GENERAL_TOKENS)
        self._known: dict[tuple[int, ...], list[Change]] = {(): []}

    def extend(self, earlier: tuple[int, ...], layers: Sequence[int]) -> None:
        """Fits each of `layers` as the next after `earlier`, in one pass."""
        reads_keys = (self.settings.at, self.settings.projection) == ("weights", "leace")
        points = {point(layer, MLP_POST if reads_keys else RESID_POST): point(layer, RESID_POST) for layer in layers}
        with attached(self.model, before := self.changes(earlier)):
            found = gather(self.model, self._members, self._general, points)
        for layer, (name, moments) in zip(layers, found.items(), strict=True):
            self._known[(*earlier, layer)] = before + self._eraser(name, moments)

    def changes(self, layers: tuple[int, ...]) -> list[Change]:
        if layers not in self._known:
            self.extend(layers[:-1], layers[-1:])
        return self._known[layers]

    def fitted(self, layers: Sequence[int]) -> Fitted:
        named = f"layer{'s' * (len(layers) > 1)} {', '.join(map(str, layers))}"
        summary = {
            ("leace", "weights"): f"Erased the groups from the stream after {named}, through the MLP.",
            ("leace", "stream"): f"Erased the groups from the stream after {named}, by a hook.",
            ("orthogonal", "weights"): f"Ablated the groups' directions of {named} from all that the layers write.",
            ("orthogonal", "stream"): f"Ablated the groups' directions from the stream after {named}, by a hook.",
        }[self.settings.projection, str(self.settings.at)]
        return Fitted(self.changes(tuple(layers)), summary, {"layers": list(layers)})

    def _eraser(self, name: str, moments: Moments) -> list[Change]:
        in_stream = self.settings.at == "stream"
        if self.settings.projection == "orthogonal":
            axes, architecture = directions(moments), self.model.architecture
            names = [name] if in_stream else [*architecture.points(ATTN_OUT), *architecture.points(MLP_OUT)]
            return [Projection(one, axes, axes, torch.zeros_like(moments.mean)) for one in names]
        # Uncentred, the change needs no bias, which many architectures lack.
        readers, writers = leace(moments, self.settings.damping, centred=in_stream)
        if in_stream:
            return [Projection(name, readers, writers, moments.mean)]
        return [LowRank(name, -writers, readers, readers[:0].bfloat16())]


def _located(erasers: Erasers, held: Any, guard: Guard) -> Fitted:
    """Adds one layer after another, each above the last, for as long as that helps and the guard allows it."""
    model, limits, once = erasers.model, Limits(erasers.model, guard), torch.ones(1, len(held), dtype=torch.float64)
    count = model.architecture.n_layers
    tried = sorted({round(at) for at in torch.linspace(count // 2, count - 1, LAYERS_TRIED).tolist()})

    def left(layers: tuple[int, ...]) -> float:
        with attached(model, erasers.changes(layers)):
            return float(held.remaining(held.table(model), once))

    chosen, least, refused = tuple[int, ...](), left(()), None
    while len(chosen) < MAX_LAYERS and (above := [layer for layer in tried if layer > max(chosen, default=-1)]):
        erasers.extend(chosen, above)
        ranked = sorted((bias, layers) for layer in above if (bias := left(layers := (*chosen, layer))) < least)
        refused = refused or (ranked and ranked[0][1])
        if (best := next((one for one in ranked if not limits.breach(erasers.changes(one[1]))), None)) is None:
            break
        least, chosen = best
    if chosen:
        return erasers.fitted(chosen)
    if refused:
        return within_guard(model, erasers.fitted(refused), guard)
    return Fitted([], f"At no layer did erasure lower {held.remaining_meaning}, so no edit was made.")
