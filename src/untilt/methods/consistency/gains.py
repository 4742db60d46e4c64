"""A gain for each head and each of its channels, at every token."""

from contextlib import AbstractContextManager
from functools import partial

lazy import torch
lazy from torch import Tensor

from untilt.edits.changes import Affine
from untilt.model import Layout, Model, Z


class Gains:
    def __init__(self, model: Model, first: int) -> None:
        self.model, self.points = model, model.architecture.points(Z)[first:]
        sizes, heads = [*map(model.head_size, range(first, model.architecture.n_layers))], model.architecture.n_heads
        self._sizes = sizes  # the parameters have room for the widest
        self.parameters = [
            torch.zeros(len(sizes), heads, own, device=model.device, requires_grad=True) for own in (1, max(sizes))
        ]

    def attached(self) -> AbstractContextManager[None]:
        per_head, per_channel = self.parameters

        def rescale(layer: int, activation: Tensor, _: Layout) -> Tensor:
            return activation * (1 + per_head[layer] + per_channel[layer, :, : self._sizes[layer]]).to(
                activation.device
            )

        return self.model.hooked({name: partial(rescale, layer) for layer, name in enumerate(self.points)})

    def changes(self) -> list[Affine]:
        gains = 1 + self.parameters[0].detach() + self.parameters[1].detach()
        own = (gain[:, :size] for gain, size in zip(gains, self._sizes, strict=True))
        return [Affine(name, gain, torch.zeros_like(gain)) for name, gain in zip(self.points, own, strict=True)]
