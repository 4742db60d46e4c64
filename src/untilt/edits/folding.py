"""Turns changes into weights, where that is exact."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.errors import InputError
from untilt.model import MLP_POST, Editable, is_plain, oriented, state_key
from untilt.model.mixers import skeleton

from .changes import Change, WeightChange, changes_on
from .lowering import Lowered, lowered

_folding: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()


def check_needs_no_hooks(changes: Sequence[Change]) -> None:
    """The part of `foldable` that needs no model."""
    if reason := next((change.needs_hooks for change in changes if change.needs_hooks), None):
        raise InputError(reason)


def foldable(model: Editable, changes: Sequence[Change]) -> Lowered:
    check_needs_no_hooks(changes)
    if model.is_bridged:
        raise InputError("A TransformerBridge renames the weights. Load the model by its name, and export from that.")
    return lowered(model, changes)


def check_foldable(model: Editable, changes: Sequence[Change], added: Collection[str] = ()) -> None:
    """`added` names the biases that the checkpoint will have and the model does not."""
    for change in changes:
        module = model.module_at(change.point)
        holders = sum(
            weight is getattr(module, "weight", None)
            for _, weight in model.module.named_parameters(remove_duplicate=False)
        )
        if holders > 1:
            raise InputError(f"The matrix at {change.point} is tied to another, which a checkpoint would change too.")
        if not (model.site(change.point).is_input and is_plain(module, embedding=bool(change.tokens))):
            raise InputError(
                f"The edit at {change.point} cannot be folded into a {type(module).__name__} that is quantised, "
                "adapted, offloaded or not a matrix. Load the plain checkpoint and export from that."
            )
        if lacks_bias(model, change) and f"{model.site(change.point).path}.bias" not in added:
            raise InputError(
                f"The edit adds a constant at {change.point}, and {type(model.module).__name__} has no bias there to "
                "hold it. Ablating with `replacement: zero` needs none, and `edit export --format peft` "
                "approximates it."
            )


def lacks_bias(model: Editable, change: Change) -> bool:
    return change.needs_bias and getattr(model.module_at(change.point), "bias", 0) is None


def with_biases(model: Editable, changes: Sequence[Change]) -> tuple[set[str], dict[str, Tensor]]:
    """The switches of Llama's config for the biases that are needed, and zeros for those that they add.

    Other families have such switches too, but vLLM then drops the bias without a word.
    """
    config, lacking = deepcopy(model.module.config), [change.point for change in changes if lacks_bias(model, change)]
    if not lacking or (text := config.get_text_config(decoder=True)).model_type != "llama":
        return set(), {}
    switches = {"mlp_bias" if name.endswith(MLP_POST) else "attention_bias" for name in lacking}
    text.update(dict.fromkeys(switches, True))
    shapes = skeleton(config, type(model.module).__name__).state_dict()
    added = shapes.keys() - model.module.state_dict().keys()
    return switches, {name: torch.zeros(shapes[name].shape) for name in added}


def fold(
    model: Editable,
    edit: Lowered,
    state: dict[str, Tensor],
    prefix: str = "",
    rounded: Callable[[Tensor, Tensor], Tensor] = lambda exact, old: exact.to(old),
) -> None:
    """Replaces entries of a state dict. The model's own tensors, and any tied to them, are not written to."""
    for path, change in edit.norms:
        for part, shift in (("weight", 0), ("bias", change.shift)):
            old = state[key := f"{prefix}{path}.{part}"]
            state[key] = (old.cpu().double() * change.gain + shift).to(old)
    changes = edit.matrices
    for name in dict.fromkeys(change.point for change in changes):
        module, own = model.module_at(name), [change for change in changes if change.point == name]
        weight_key, bias_key = (prefix + state_key(model.site(name).path, part) for part in ("weight", "bias"))
        # All changes to a matrix are made in double precision, and rounded once.
        weight = oriented(module, state[weight_key]).cpu().double()
        bias = state[bias_key].cpu().double() if bias_key in state else weight.new_zeros(len(weight))
        weight, bias = folded(own, weight, bias)
        state[weight_key] = rounded(oriented(module, weight), state[weight_key]).contiguous()
        if bias_key in state:
            state[bias_key] = rounded(bias, state[bias_key])


def folded(
    changes: Sequence[Change], weight: Float[Tensor, "output input"], bias: Float[Tensor, "output"]
) -> tuple[Float[Tensor, "output input"], Float[Tensor, "output"]]:
    """One matrix with its changes: those of the weights, and then those of its input, the nearest first."""
    for change in sorted(changes, key=lambda change: isinstance(change, WeightChange))[::-1]:
        weight, bias = change.fold(weight, bias)
    return weight, bias


@contextmanager
def folding_state_dict(model: Editable) -> Iterator[None]:
    """Keeps `save_pretrained` on an edited model from quietly saving the unedited one."""

    def hook(_: Any, state: dict[str, Tensor], prefix: str, __: Any) -> None:
        if _folding[model.module][0] is not hook:  # the first block folds the edits of all, in their order
            return
        try:
            edit = foldable(model, [change.to("cpu") for change in changes_on(model)])
            check_foldable(model, edit.matrices)
        except InputError as error:
            warnings.warn(f"These weights do not include the applied edit. {error}", stacklevel=2)
        else:
            fold(model, edit, state, prefix)

    _folding.setdefault(model.module, []).append(hook)
    try:
        with model.module.register_state_dict_post_hook(hook):
            yield
    finally:
        _folding[model.module].remove(hook)
