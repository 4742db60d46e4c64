"""Many variants of one pass. Each resumes at its first changed layer and reruns only the tokens that change."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from einops import rearrange, repeat
lazy import torch
lazy import transformers
lazy from jaxtyping import Bool, Float, Int
lazy from torch import Tensor

from untilt.errors import NumericalError
from untilt.model.editable import has_linked_hooks
from untilt.model.layout import Layout
from untilt.model.model import Hook, Model
from untilt.model.room import token_budget
from untilt.model.sharing import in_halves

from .batching import place_budget
from .packing import Batch
from .passes import Pass, read, read_batch
from .resuming import Streams

# Rerun tokens attend to each other too, so a row takes only this many, or as many as it had.
TAIL_COLUMNS = 96


class Replay:
    """Runs a batch once and remembers what reruns need.

    Args:
        resume_layers: The layers at which reruns may start.
        tails: Whether to keep keys and values, so that a rerun can skip the tokens before a change.
    """

    def __init__(
        self, model: Model, batch: Batch, *, normalise: bool, resume_layers: Sequence[int] = (), tails: bool = True
    ) -> None:
        self.model, self.batch, self.normalise = model, batch, normalise
        self._cache = transformers.DynamicCache() if tails and batch.sees is not None else None
        self._streams = Streams(model)
        with torch.no_grad(), self._streams.keeping(resume_layers):
            self._clean = read_batch(model, batch, normalise=normalise, cache=self._cache)

    @property
    def clean(self) -> Float[Tensor, "example line cell"]:
        return self.batch.table(self._clean)

    @property
    def skips_tokens(self) -> bool:
        """False if a rerun runs every token, whichever are touched."""
        return self._cache is not None

    def rerun(
        self,
        hooks: Mapping[str, Hook],
        variants: int,
        *,
        layer: int = 0,
        touched: Bool[Tensor, "#variant row column"] | None = None,
    ) -> Float[Tensor, "variant example line cell"]:
        """The reads under `hooks`, which tell the variants apart by `layout.variant`.

        Args:
            layer: The first layer that the hooks change.
            touched: The tokens that they change. By default, all.
        """
        changed = self._downstream(touched, variants)
        passes = -(-variants // self._variants_at_once(changed))
        groups: Any = torch.arange(variants, device=self.model.device).tensor_split(passes)

        def run(group: Any) -> Tensor:
            return self._run(group, None if changed is None else changed[group])

        with self._streams.resumed_at(layer), self.model.hooked(hooks):
            values = torch.cat(list(in_halves(run, groups)))
        if not values.isfinite().all():
            raise NumericalError(f"The model's output is not finite after a change at {next(iter(hooks))}.")
        return self.batch.table(values)

    def _variants_at_once(self, changed: Bool[Tensor, "variant row column"] | None) -> int:
        rows, columns = self.batch.tokens.shape
        room, size = token_budget(self.model) // rows, float(columns)
        if changed is not None:
            room, size = min(room, max(columns, TAIL_COLUMNS)), max(float(changed.sum(-1).amax(-1).float().mean()), 1)
        for_logits = place_budget(self.model) // len(self.batch.read_slots.unique()) if self.normalise else room
        return max(min(int(room / size), for_logits), 1)

    def _downstream(self, touched: Tensor | None, variants: int) -> Bool[Tensor, "variant row column"] | None:
        """The tokens that see a touched one, or None if all must be rerun."""
        if touched is None or self._cache is None or self.batch.sees is None:
            return None
        reached = torch.einsum("rqk,vrk->vrq", self.batch.sees.float(), touched.float()) > 0
        if has_linked_hooks():  # a gate decides at the end of the prompt
            seen = torch.einsum("rqk,vrq->vrk", self.batch.sees.float(), reached.float()) > 0
            reached |= seen & self.batch.layout.ends_prompt
        return reached.expand(variants, -1, -1)

    def _run(self, variants: Int[Tensor, "variant"], changed: Tensor | None) -> Float[Tensor, "variant read"]:
        batch = self.batch
        values = self._clean.repeat(len(variants), 1)
        if changed is not None and not changed.flatten(1)[:, batch.read_slots].any():
            return values
        layout, sees, cache = self._whole_copies(variants) if changed is None else self._tails(variants, changed)
        real = layout.position >= 0
        moved_to = torch.full((len(variants), batch.tokens.numel()), -1, device=real.device)
        moved_to[layout.variant[real] - variants[0], layout.source[real]] = real.flatten().nonzero()[:, 0]
        slots = moved_to[:, batch.read_slots]
        rerun = slots >= 0
        inputs = Pass(batch, layout, sees, cache)
        tokens = batch.read_tokens.expand_as(slots)[rerun]
        return values.masked_scatter(rerun, read(self.model, inputs, slots[rerun], tokens, normalise=self.normalise))

    def _whole_copies(self, variants: Int[Tensor, "variant"]) -> tuple[Layout, Tensor | None, None]:
        def tile(values: Tensor) -> Tensor:
            return repeat(values, "row ... -> (variant row) ...", variant=len(variants))

        rows, columns = self.batch.tokens.shape
        variant = repeat(variants, "variant -> (variant row) column", row=rows, column=columns)
        sees = None if self.batch.sees is None else tile(self.batch.sees)
        return replace(self.batch.layout.map(tile), variant=variant), sees, None

    def _tails(
        self, variants: Int[Tensor, "variant"], changed: Bool[Tensor, "variant row column"]
    ) -> tuple[Layout, Bool[Tensor, "row tail key"], Any]:
        """Appends the changed tokens of all variants to their rows, behind the remembered keys and values."""
        assert self.batch.sees is not None
        rows, columns = self.batch.tokens.shape
        wanted = rearrange(changed, "variant row column -> row (variant column)")
        order = wanted.byte().argsort(dim=-1, descending=True, stable=True)[:, : int(wanted.sum(-1).max())]
        real, variant, column = wanted.gather(1, order), order // columns, order % columns
        row = torch.arange(rows, device=order.device)[:, None]
        ancestors = self.batch.sees[row, column]
        sees_old = ancestors & ~changed[variant, row]
        sees_new = ancestors.gather(2, repeat(column, "row key -> row tail key", tail=column.shape[1]))
        sees_new &= (variant[:, :, None] == variant[:, None, :]) & (real[:, None, :] | ~real[:, :, None])
        layout = self.batch.layout.map(lambda values: values.gather(1, column))
        layout = replace(layout, position=layout.position.masked_fill(~real, -1), variant=variants[variant])
        return layout, torch.cat([sees_old, sees_new], -1), self._cache_copy()

    def _cache_copy(self) -> Any:
        """A cache grows by concatenation, so a copy can share the remembered tensors."""
        cache = copy(self._cache)
        assert cache is not None
        cache.layers = [copy(layer) for layer in cache.layers]
        return cache
