"""How the residual stream is written. Architectures differ here in ways that only a trial pass shows."""

from contextlib import ExitStack
from functools import partial
from typing import Any

lazy import torch
lazy from torch import Tensor

from .architecture import ATTN_OUT, MLP_OUT, RESID_POST, RESID_PRE, point
from .model import Model
from .queries import Prompt, Query
from .runner import activations, make_batch


def is_additive(model: Model, layer: int) -> bool:
    """Whether the layer adds what its attention and its MLP give as it is, with no norm or scale in between."""
    if MLP_OUT not in model.architecture.block_sites:
        return False
    *parts, whole = _trial(model, [point(layer, site) for site in (RESID_PRE, ATTN_OUT, MLP_OUT, RESID_POST)])
    return bool((sum(parts) - whole).norm() <= max(1e-4, 4 * torch.finfo(model.dtype).eps) * whole.norm())


def closing_norm(model: Model, layer: int) -> str | None:
    """The path of the LayerNorm whose output is the layer's, as in BERT."""

    def keep(path: str, _: Any, __: Any, output: Tensor) -> None:
        outputs[path] = output

    name, outputs = point(layer, RESID_POST), dict[str, Any]()
    with ExitStack() as stack:
        for path, module in model.module_at(name).named_modules(prefix=model.site(name).path):
            if type(module) is torch.nn.LayerNorm and module.bias is not None:
                stack.enter_context(module.register_forward_hook(partial(keep, path)))
        [stream] = _trial(model, [name])
    return next((path for path, own in outputs.items() if torch.equal(own.float().cpu().view_as(stream), stream)), None)


def _trial(model: Model, points: list[str]) -> list[Tensor]:
    with torch.no_grad(), model.unedited():
        found = activations(model, make_batch(model, [(0, Query((Prompt((5, 6, 7), 2),)))]), points)
    return [found[name].float().cpu() for name in points]
