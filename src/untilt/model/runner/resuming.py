"""Starts a pass at a later layer, from a residual stream that was kept."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.model.architecture import RESID_PRE, point
from untilt.model.editable import has_linked_hooks
from untilt.model.layout import Layout
from untilt.model.model import Model
from untilt.model.shadow import shadowed


class Streams:
    """Those of one batch, by the layer that they enter."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.kept: dict[int, Float[Tensor, "slot width"]] = {}
        self._returns_tuples = False

    @contextmanager
    def keeping(self, layers: Sequence[int]) -> Iterator[None]:
        def keep(layer: int, stream: Tensor, _: Layout) -> None:
            self.kept[layer] = stream.flatten(0, 1)

        def note(_: Any, __: Any, output: Any) -> None:
            self._returns_tuples = isinstance(output, tuple)

        layers = layers if self.model.architecture.can_skip_layers and not has_linked_hooks() else ()
        hooks = {point(layer, RESID_PRE): partial(keep, layer) for layer in layers}
        with self.model.hooked(hooks), self.model.module_at(point(0, RESID_PRE)).register_forward_hook(note):
            yield

    @contextmanager
    def resumed_at(self, layer: int | None) -> Iterator[None]:
        """Without a stream for that layer, the pass starts at the beginning."""

        def skip(stream: Tensor, *_: Any, **__: Any) -> Any:
            return (stream, None) if self._returns_tuples else stream

        with ExitStack() as stack:
            if layer is not None and (kept := self.kept.get(layer)) is not None:
                for earlier in range(layer):
                    stack.enter_context(shadowed(self.model.module_at(point(earlier, RESID_PRE)), "forward", skip))
                restore = {point(layer, RESID_PRE): lambda _, layout: kept[layout.source.to(kept.device)]}
                stack.enter_context(self.model.hooked(restore))
            yield
