"""What a hook is told about the tokens of the pass in progress."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

lazy import torch
lazy from jaxtyping import Bool, Int
lazy from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """A row may hold several prompts, so a column is not a position. Hooks ask here."""

    position: Int[Tensor, "row column"]
    """The token's place in its own prompt, or -1 for padding."""
    answering: Bool[Tensor, "row column"]
    """True at the last prompt token and at every generated one."""
    ends_prompt: Bool[Tensor, "row column"]
    """True at the last prompt token. The nearest such column before a generated token is that of its own prompt."""
    example: Int[Tensor, "row column"]
    """Which of the batch's examples the token belongs to. A shared token names the first."""
    source: Int[Tensor, "row column"]
    """The token's flat index in the batch. A rerun keeps the indices of the pass that it repeats."""
    variant: Int[Tensor, "row column"]
    """Which variant of a rerun the token belongs to."""

    @cached_property
    def all_answering(self) -> bool:
        """True in each step of `generate` after the first, where every operation of a hook shows in the time."""
        return bool(self.answering.all())

    @cached_property
    def is_continuation(self) -> bool:
        """True if no prompt ends in this pass, as in the steps of `generate` after the first."""
        return not self.ends_prompt.any()

    def map(self, change: Callable[[Tensor], Tensor]) -> Layout:
        return Layout(*(change(getattr(self, field.name)) for field in fields(self)))

    @classmethod
    def of_padded_rows(cls, real: Bool[Tensor, "row column"], prompt_columns: int | None = None) -> Layout:
        """One prompt a row, padded on either side. Columns from `prompt_columns` on were generated."""
        position = torch.where(real, real.cumsum(-1) - 1, -1)
        last_of_prompt = real[:, :prompt_columns].sum(-1, keepdim=True) - 1
        source = torch.arange(real.numel(), device=real.device).view_as(real)
        row = source // real.shape[1]
        answering, ends_prompt = real & (position >= last_of_prompt), real & (position == last_of_prompt)
        return cls(position, answering, ends_prompt, row, source, torch.zeros_like(source))


_current: ContextVar[Layout | None] = ContextVar("layout", default=None)


def current_layout() -> Layout | None:
    """The layout of the runner's pass, or None when the call is the user's own."""
    return _current.get()


@contextmanager
def laid_out(layout: Layout) -> Iterator[None]:
    token = _current.set(layout)
    try:
        yield
    finally:
        _current.reset(token)


class CallWatcher:
    """Works out the layout of the user's own `forward` and `generate` calls from their arguments."""

    def __init__(self) -> None:
        self._prompt_columns: int | None = None
        self._mask: Tensor | None = None
        self._cached_columns, self._rows = 0, 1
        self._layout: Layout | None = None

    def before_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(args) > 1:
            kwargs = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        cache, mask = kwargs.get("past_key_values"), kwargs.get("attention_mask")
        self._cached_columns = int(cache.get_seq_length()) if cache is not None else 0
        self._mask = mask if isinstance(mask, torch.Tensor) and mask.ndim == 2 else None
        given = (
            value for value in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")) if value is not None
        )
        self._rows = next(map(len, given), 1)
        self._layout = None

    def after_forward(self, *_: Any) -> None:
        self.before_forward(None, (), {})

    def around_generate(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        """Without a cache each step looks like a new, longer prompt. Only `generate` knows where the real one ends."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            given = [*args[:1], *map(kwargs.get, ("inputs", "input_ids", "inputs_embeds"))]
            self._prompt_columns = next((prompt.shape[1] for prompt in given if prompt is not None), 1)
            try:
                return generate(*args, **kwargs)
            finally:
                self._prompt_columns = None

        return watched

    def layout(self, activation: Tensor) -> Layout:
        flat = activation.ndim == 2  # as in OPT's MLP
        rows, columns = (self._rows, len(activation) // self._rows) if flat else activation.shape[:2]
        if self._layout is None or self._layout.position.shape != (rows, columns):
            real = self._mask
            if real is None:
                real = activation.new_ones(rows, self._cached_columns + columns)
            # One token behind a cache is a step of the user's own loop of generation.
            stepping = self._cached_columns if columns == 1 else None
            whole = Layout.of_padded_rows(real.bool(), self._prompt_columns or stepping or None)
            self._layout = whole.map(lambda values: values[:, -columns:])
        return self._layout
