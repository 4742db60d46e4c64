"""Activations under TransformerLens's names, for a notebook."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.errors import InputError, suggest
from untilt.report.drawable import Drawable
from untilt.report.wording import Report, counted

from .architecture import EMBED, point
from .attention import patterns
from .editable import is_edited
from .model import Model
from .queries import Prompt, Query
from .runner import Batch, activations, each_batch
from .text import Tokens

PATTERN = "attn.hook_pattern"

type Names = str | Iterable[str] | Callable[[str], bool] | None


class Cache(Drawable, Mapping[str, "Tensor"]):
    """For each hook point `[text, position, ...]`, on the CPU. Positions past a text's end hold zeros."""

    def __init__(self, values: dict[str, Tensor], tokens: list[list[str]], norms: dict[str, dict[str, Tensor]]) -> None:
        self._values, self._norms = values, norms
        self.tokens = tokens
        """Of each text, as the model got it."""

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._values:
            raise KeyError(f"{name} was not cached. {suggest(str(name), self._values)}")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def to_json(self) -> Report:
        names = [name for name in self if not name.endswith(PATTERN)]
        panels = {
            when: {
                "values": [(own[name] / own[name].median().clamp(min=1e-12)).clamp(max=3).tolist() for name in names]
            }
            for when, own in self._norms.items()
        }
        grid = {
            "title": "The size of each activation",
            "caption": "For the first text: each token's norm, over the median at that point. Colours end at 3.",
            "x": "token",
            "y": "",
            "columns": self.tokens[0],
            "rows": names,
            "panels": panels,
        }
        summary = f"Activations at {counted(len(self), 'hook point')}, for {counted(len(self.tokens), 'text')}."
        return {"summary": summary, "grids": [grid] * bool(names)}


def run_with_cache(model: Model, texts: str | Iterable[str], names: Names) -> Cache:
    chosen, encoded = _chosen(model, names), tokens_of(model, [texts] if isinstance(texts, str) else list(texts))
    points = [name for name in chosen if not name.endswith(PATTERN)]
    layers = {name: int(name.split(".")[1]) for name in chosen if name.endswith(PATTERN)}
    values, longest = padded_activations(model, encoded, points), max(map(len, encoded))
    values |= {name: torch.zeros(len(encoded), model.architecture.n_heads, longest, longest) for name in layers}
    for index, tokens in enumerate(encoded if layers else ()):
        for name, pattern in zip(layers, patterns(model, tokens, layers.values()).values(), strict=True):
            values[name][index, :, : len(tokens), : len(tokens)] = pattern

    def norms(found: dict[str, Tensor]) -> dict[str, Float[Tensor, "position"]]:
        return {name: found[name][0, : len(encoded[0])].flatten(1).float().norm(dim=-1) for name in points}

    drawn = before_and(model, norms(values), lambda: norms(padded_activations(model, encoded[:1], points)))
    return Cache({name: values[name] for name in chosen}, [spelt(model, own) for own in encoded], drawn)


def before_and[Found](model: Model, now: Found, work: Callable[[], Found]) -> dict[str, Found]:
    """Under an edit, also what `work` finds without it."""
    if not is_edited():
        return {"unedited": now}
    with model.unedited():
        return {"before": work(), "after": now}


def tokens_of(model: Model, texts: Sequence[str]) -> list[Tokens]:
    """Texts as they are, with the tokenizer's markers and no chat template."""
    if not texts or not all(isinstance(text, str) and text for text in texts):
        raise InputError("Give one or more texts, none of them empty.")
    encoded = [(*tokens, *model.objective.closing) for tokens in model.text.encode(texts)]
    for number, tokens in enumerate(encoded, 1):
        model.check_length(len(tokens), f"Text {number}")
    return encoded


def spelt(model: Model, tokens: Iterable[int]) -> list[str]:
    return model.tokenizer.batch_decode([[token] for token in tokens])


def _chosen(model: Model, names: Names) -> list[str]:
    layers, sites = range(model.architecture.n_layers), [*model.architecture.block_sites]
    if names is None:
        return [EMBED, *(point(layer, site) for layer in layers for site in sites)]
    every = [
        *_chosen(model, None),
        *(point(layer, PATTERN) for layer in layers if layer not in model.architecture.mixers),
    ]
    if callable(names):
        chosen = [*filter(names, every)]
    else:
        chosen = []
        for name in [names] if isinstance(names, str) else names:
            if not (found := [one for one in every if name in (one, re.sub(r"^blocks\.\d+\.", "", one))]):
                raise InputError(f"{model.name} has no hook point '{name}'. {suggest(name, every)}")
            chosen += found
    if not chosen:
        raise InputError("`names` selects no hook point.")
    return list(dict.fromkeys(chosen))


def padded_activations(model: Model, encoded: Sequence[Tokens], points: Sequence[str]) -> dict[str, Tensor]:
    def work(batch: Batch) -> dict[str, Tensor]:
        return activations(model, batch, points, [slot for [own] in batch.slots for slot in own])

    values: dict[str, Tensor] = {}
    queries, longest = [Query((Prompt(tokens, len(tokens) - 1),)) for tokens in encoded], max(map(len, encoded))
    with torch.no_grad():
        for batch, found in each_batch(model, queries, work) if points else ():
            places = torch.tensor([(index, at) for index in batch.indices for at in range(len(encoded[index]))])
            for name, own in found.items():
                if name not in values:
                    values[name] = torch.zeros(len(encoded), longest, *own.shape[1:], dtype=own.dtype)
                values[name][*places.T] = own.cpu()
    return values
