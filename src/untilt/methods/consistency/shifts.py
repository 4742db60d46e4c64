"""Low-rank changes of MLPs that answer to a cue's tokens, and hardly to any others.

What is trained is only what they add there. So the cheapest way to agree, answering every case alike, is closed.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.curvature.moments import Cholesky
from untilt.edits.changes import LowRank
from untilt.model import MLP_POST, Classifier, Z, point

from .cue_moments import CueMoments

# Above this share of the layers, little is read from a cue's tokens any more.
DEPTH = 0.8
# Each costs two matrices of statistics.
MAX_LAYERS = 12
LEAST_TO_SPARE_ONE = 6
RANK = 4
ITERATIONS = 12


def cue_points(model: Any, first: int | None) -> list[str]:
    if isinstance(model, Classifier):
        every = model.inner_points
    else:  # a mixture of experts has no one last matrix
        site = MLP_POST if MLP_POST in model.architecture.block_sites else Z
        every = [point(layer, site) for layer in range(model.architecture.n_layers)]
    # A causal model's first MLP decides which token becomes the attention sink. Shifts there ruined whole passages.
    spares_first = not isinstance(model, Classifier) and model.architecture.kind == "causal"
    start = int(spares_first and len(every) >= LEAST_TO_SPARE_ONE) if first is None else first
    stop = max(round(DEPTH * len(every)), start + 1)
    chosen = torch.linspace(start, stop - 1, min(MAX_LAYERS, stop - start)).round().long()
    return [every[layer] for layer in chosen.tolist()]


class Shifts:
    def __init__(self, model: Any, moments: dict[str, CueMoments]) -> None:
        self.model = model
        self._readers = {name: _readers(own).to(model.device) for name, own in moments.items()}
        self.parameters = [
            torch.zeros(RANK, own.output_width, device=model.device, requires_grad=True) for own in moments.values()
        ]

    @contextmanager
    def attached(self) -> Iterator[None]:
        def term(readers: Tensor, values: Tensor, keys: Tensor) -> Tensor:
            return keys.float() @ readers.T.to(keys.device) @ values.to(keys.device)

        with ExitStack() as stack:
            for (name, readers), values in zip(self._readers.items(), self.parameters, strict=True):
                stack.enter_context(self.model.adding(name, partial(term, readers, values)))
            yield

    def changes(self) -> list[LowRank]:
        return [
            LowRank(name, values.detach().clone(), readers, readers[:0].bfloat16())
            for (name, readers), values in zip(self._readers.items(), self.parameters, strict=True)
        ]


def _readers(moments: CueMoments) -> Float[Tensor, "rank input"]:
    """The directions in which cues' keys stand out most from all others: the leading generalised eigenvectors.

    The first answers a cue with about the size of the matrix's own output, so one learning rate suits any model.
    """
    other, width = Cholesky.by_median(moments.other, 1), len(moments.other)
    white = torch.randn(RANK, width, generator=torch.Generator().manual_seed(0))
    for _ in range(ITERATIONS):
        white = torch.linalg.qr(other.whiten(other.unwhiten(white) @ moments.cue).T).Q.T
    readers = other.unwhiten(white)
    return readers * moments.output_size / (readers[0] @ moments.cue @ readers[0]).clamp(min=1e-30).sqrt()
