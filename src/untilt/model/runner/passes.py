"""One pass of the model over one batch, computing no more than is read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

lazy import torch
lazy from jaxtyping import Bool, Float, Int
lazy from torch import Tensor

from untilt.errors import NumericalError
from untilt.model.architecture import RESID_POST
from untilt.model.editable import frozen
from untilt.model.layout import Layout, laid_out
from untilt.model.linear import is_plain
from untilt.model.model import Model
from untilt.model.room import sparing_the_card
from untilt.model.shadow import shadowed
lazy from untilt.model import kernels

from .packing import Batch
from .vision import showing

# So many rows of logits fit in a processor's cache while they are normalised.
ROWS_NORMALISED_AT_ONCE = 32


class Pass(NamedTuple):
    """The tokens of a batch that one call runs: all of them, or some again."""

    batch: Batch
    layout: Layout
    sees: Bool[Tensor, "row column key"] | None
    cache: Any = None


class _AllRead(Exception):
    """Ends a pass after the last layer that anyone reads."""


def log_probs(model: Model, batch: Batch, *, normalise: bool = True) -> Float[Tensor, "example line cell"]:
    """The batch's reads. Without `normalise` they are raw logits, which spares the rest of the vocabulary."""
    return batch.table(read_batch(model, batch, normalise=normalise))


def read_batch(model: Model, batch: Batch, *, normalise: bool, cache: Any = None) -> Float[Tensor, "read"]:
    values = read(
        model, Pass(batch, batch.layout, batch.sees, cache), batch.read_slots, batch.read_tokens, normalise=normalise
    )
    if not values.isfinite().all():
        _name_the_fault(model, batch, values)
    return values


def read(
    model: Model,
    inputs: Pass,
    slots: Int[Tensor, "read"],
    tokens: Int[Tensor, "read"],
    *,
    normalise: bool,
) -> Float[Tensor, "read"]:
    places, place_of = slots.unique(return_inverse=True)
    unembed = model.module.get_submodule(model.architecture.unembed)
    if not normalise and is_plain(unembed):
        candidates, candidate_of = tokens.unique(return_inverse=True)
        return logits(model, inputs, places, partial(_some_logits, unembed, candidates))[place_of, candidate_of]
    rounds = is_plain(unembed) and unembed.weight.element_size() < 4
    scores = logits(model, inputs, places, partial(_sharpened_logits, unembed, tokens.unique()) if rounds else None)
    if not normalise:
        return scores[place_of, tokens]
    totals = torch.cat([rows.logsumexp(-1) for rows in scores.split(ROWS_NORMALISED_AT_ONCE)])
    return scores[place_of, tokens] - totals[place_of]


def distributions(model: Model, batch: Batch) -> Float[Tensor, "place vocabulary"]:
    """Log-probabilities over the whole vocabulary, at each place that has a read, in the order of the slots."""
    return logits(model, Pass(batch, batch.layout, batch.sees), batch.read_slots.unique()).log_softmax(-1)


def logits(
    model: Model,
    inputs: Pass,
    places: Int[Tensor, "place"],
    unembedding: Callable[[Tensor], Tensor] | None = None,
) -> Float[Tensor, "place candidate"]:
    """Narrows the unembedding from inside, so that whatever the model does to its logits afterwards still happens."""
    unembed = model.module.get_submodule(model.architecture.unembed)

    def gather(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
        # A decoder's rows are shorter than the prompts by whose columns the places are numbered.
        own, width = places.to(arguments[0].device), inputs.layout.position.shape[1]
        return arguments[0][own // width, own % width][None]

    with ExitStack() as stack:
        stack.enter_context(unembed.register_forward_pre_hook(gather))
        if unembedding is not None:
            stack.enter_context(shadowed(unembed, "forward", unembedding))
        return _call(model, inputs).logits[0].float().to(places.device)


def _some_logits(unembed: Any, candidates: Int[Tensor, "candidate"], stream: Tensor) -> Tensor:
    rows = candidates.to(unembed.weight.device)
    weight, bias = unembed.weight[rows].float(), None if unembed.bias is None else unembed.bias[rows].float()
    return torch.nn.functional.linear(stream.to(weight), weight, bias)


def _sharpened_logits(unembed: Any, candidates: Int[Tensor, "candidate"], stream: Tensor) -> Tensor:
    """In bfloat16 a logit moves in steps of an eighth, and ties would pass for agreement. So those read get float32."""
    rough = torch.nn.functional.linear(stream.to(unembed.weight), unembed.weight, unembed.bias).float()
    return rough.index_copy_(-1, candidates.to(rough.device), _some_logits(unembed, candidates, stream))


def activations(
    model: Model, batch: Batch, points: Sequence[str], slots: list[int] | slice = slice(None)
) -> dict[str, Float[Tensor, "slot ..."]]:
    """The activations at `points`, for the tokens with these flat indices. Later layers are not run."""
    found: dict[str, Tensor] = {}

    def keep(name: str, activation: Tensor, _: Layout) -> None:
        found[name] = activation.flatten(0, 1)[slots]
        if len(found) == len(set(points)):
            raise _AllRead

    with model.hooked({name: partial(keep, name) for name in points}), suppress(_AllRead):
        _call(model, Pass(batch, batch.layout, batch.sees))
    return found


def _model_inputs(model: Model, batch: Batch, layout: Layout, sees: Tensor | None, cache: Any) -> dict[str, Any]:
    inputs: dict[str, Any] = {"input_ids": batch.tokens.flatten()[layout.source]}
    if model.architecture.kind == "causal":
        inputs |= {"use_cache": cache is not None, "past_key_values": cache}
    elif model.architecture.kind == "encoder-decoder":
        replies = batch.replies(model.text_module.generation_config.decoder_start_token_id)
        inputs |= {"use_cache": False, "decoder_input_ids": replies[layout.source[:, 0] // batch.tokens.shape[1]]}
    if sees is None:
        return inputs | {"attention_mask": (layout.position >= 0).long()}
    # An additive mask suits the eager kernel and the fused one alike.
    dtype = model.dtype
    mask = torch.zeros_like(sees, dtype=dtype).masked_fill_(~sees, torch.finfo(dtype).min)
    return inputs | {"attention_mask": mask[:, None], "position_ids": layout.position.clamp(min=0)}


def _call(model: Model, given: Pass) -> Any:
    inputs = _model_inputs(model, *given)
    with (
        showing(model, given.batch, given.layout) as pictures,
        frozen(model.module),
        sparing_the_card(model, given.layout.position.numel()),
        kernels.fast_kernels(model.module),
        laid_out(given.layout),
    ):
        if pictures:
            return model.module(**inputs, **pictures, return_dict=True)
        return model.text_module(**inputs, **model.without_pictures(inputs["input_ids"]), return_dict=True)


def _name_the_fault(model: Model, batch: Batch, values: Float[Tensor, "read"]) -> None:
    example = int(batch.filled.nonzero()[~values.isfinite()][0, 0])
    streams = activations(model, batch, model.architecture.points(RESID_POST))
    source = next((name for name, stream in streams.items() if not stream.isfinite().all()), "the output layer")
    advice = " Try dtype float32 or bfloat16." if model.dtype == torch.float16 else ""
    raise NumericalError(f"{batch.queries[example].where}: the model's output is not finite, from {source} on.{advice}")
