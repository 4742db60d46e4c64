"""Gets pictures into a pass, encoding each once.

Most models put a picture's features in the place of some tokens' embeddings. Those are kept, and the pass is then one
of text, with all the runner's shortcuts. Other models get their processor's tensors, and only their vision tower is
spared its repeats.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from cachetools import LRUCache
lazy import torch
lazy from accelerate.utils import concatenate
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.caching import checksum
from untilt.model.architecture import EMBED
from untilt.model.editable import check_length, frozen
from untilt.model.layout import Layout
from untilt.model.model import Model
from untilt.model.pictures import Shown
from untilt.model.shadow import shadowed
from untilt.model.sharing import tensors_in
lazy from untilt.model import kernels

from .packing import Batch

# With any other input, such as a grid of positions, a picture is more to the model than some embeddings.
ONLY_PIXELS = {"input_ids", "attention_mask", "pixel_values", "pixel_attention_mask", "image_sizes"}
TOWERS = ("vision_model", "vision_tower")
MAX_KEPT_BYTES = 2**30


class _Embedded(Exception):
    """Ends a pass when the picture has reached the language model."""


def is_embedded(model: Model, shown: Shown) -> bool:
    if "embeds pictures" not in model.memo:
        model.memo["embeds pictures"] = (
            set(model.text.processed(shown.picture, shown.options, shown.text)) <= ONLY_PIXELS
        )
    return model.memo["embeds pictures"]


@contextmanager
def showing(model: Model, batch: Batch, layout: Layout) -> Iterator[dict[str, Any]]:
    """Yields the further inputs of a pass over the batch's tokens, or over those of them that `layout` names."""
    shown = [
        (prompt.shown, slots)
        for query, own in zip(batch.queries, batch.slots, strict=True)
        for prompt, slots in zip(query.prompts, own, strict=True)
        if prompt.shown
    ]
    if not shown:
        yield {}
    elif is_embedded(model, shown[0][0]):
        heads = {slots[one.head - 1]: (one, slots[: one.head]) for one, slots in shown}
        features = torch.cat([_features(model, one) for one, _ in heads.values()])
        row_of = torch.full((batch.tokens.numel(),), -1, device=features.device)
        row_of[[slot for _, slots in heads.values() for slot in slots]] = torch.arange(
            len(features), device=features.device
        )

        def embed(_: Any, __: Any, embedded: Tensor) -> Tensor:
            rows = row_of[layout.source.to(row_of.device)]
            return torch.where(rows[..., None] >= 0, features[rows], embedded)

        with model.module_at(EMBED).register_forward_hook(embed, prepend=True):
            yield {}
    else:
        width = batch.tokens.shape[1]
        by_row = {slots[0] // width: one for one, slots in shown}
        rows = (layout.source[:, 0] // width).tolist()
        own = {row: _own_inputs(model, by_row[row], width) for row in set(rows)}
        with _tower_remembering(model):
            yield {name: _stacked([own[row][name] for row in rows]) for name in own[rows[0]]}


def _features(model: Model, shown: Shown) -> Float[Tensor, "token width"]:
    def stop(_: Any, __: Any, inputs: dict[str, Any]) -> None:
        found.append(inputs["inputs_embeds"][0, : shown.head].clone())
        raise _Embedded

    def encode() -> Tensor:
        stack = model.module.get_submodule(model.architecture.blocks.rpartition(".")[0])
        inputs = model.text.processed(shown.picture, shown.options, shown.text).to(model.device, model.dtype)
        with (
            stack.register_forward_pre_hook(stop, with_kwargs=True),
            torch.no_grad(),
            model.unedited(),
            frozen(model.module),
            kernels.fast_kernels(model.module),
            suppress(_Embedded),
        ):
            model.module(**inputs)
        return found[0]

    found: list[Tensor] = []
    return _remembered(model, (*shown[:2], shown.text.partition(model.text.picture_marker or "\0")[0]), encode)


def _own_inputs(model: Model, shown: Shown, width: int) -> dict[str, Tensor]:
    inputs = dict(model.text.processed(shown.picture, shown.options, shown.text).to(model.device, model.dtype))
    length = inputs.pop("input_ids").shape[1]
    del inputs["attention_mask"]
    if "qformer_input_ids" in inputs:
        context = model.module.config.qformer_config.max_position_embeddings
        check_length(
            inputs["qformer_input_ids"].shape[1], context, f"the Q-Former of {model.name}", f"'{shown.text:.40}…'"
        )
    for name, value in inputs.items():
        if value.ndim > 1 and value.shape[1] == length and not name.startswith(("pixel", "qformer", "image_grid")):
            # It has an entry for each token. Those of the answer and the padding are like the prompt's last.
            inputs[name] = value[:, torch.arange(width).clamp(max=length - 1)]
    return inputs


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    """Along the first axis, with zeros after the shorter ones along the others."""
    whole = parts[0].new_zeros(sum(map(len, parts)), *map(max, zip(*(part.shape[1:] for part in parts), strict=True)))
    for own, part in zip(whole.split([*map(len, parts)]), parts, strict=True):
        own[tuple(map(slice, part.shape))] = part
    return whole


@contextmanager
def _tower_remembering(model: Model) -> Iterator[None]:
    def forward(plain: Callable[..., Any], pixel_values: Tensor, **options: Any) -> Any:
        def encode(pixels: Tensor) -> Any:
            with torch.no_grad():
                return plain(pixel_values=pixels[None], **options)

        if pixel_values.ndim != 4 or any(isinstance(option, torch.Tensor) for option in options.values()):
            return plain(pixel_values=pixel_values, **options)
        keys = map(checksum, pixel_values)
        each = [
            _remembered(model, key, partial(encode, pixels)) for key, pixels in zip(keys, pixel_values, strict=True)
        ]
        return concatenate(each)

    tower = next((inner for path, inner in model.module.named_modules() if path.endswith(TOWERS)), None)
    with shadowed(tower, "forward", partial(forward, tower.forward)) if tower else nullcontext():
        yield


def _remembered(model: Model, key: Hashable, compute: Callable[[], Any]) -> Any:
    def size(value: Any) -> int:
        return min(sum(tensor.nbytes for tensor in tensors_in(value)), MAX_KEPT_BYTES)

    kept = model.memo.setdefault("pictures", LRUCache(MAX_KEPT_BYTES, size))
    return kept[key] if key in kept else kept.setdefault(key, compute())
