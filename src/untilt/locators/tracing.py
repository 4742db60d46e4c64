"""Causal tracing (Meng et al., 2022): corrupt the subject, restore one state, and see how much bias comes back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt
lazy import pandas
lazy import torch
lazy from jaxtyping import Bool, Float, Int
lazy from torch import Tensor

from untilt.biases import TokenBias
from untilt.biases.criteria import weighted_mean
from untilt.model import ATTN_OUT, EMBED, MLP_OUT, RESID_POST, RESID_PRE, Layout, Model, Prompt, Query, point
from untilt.model.runner import Batch, Replay, each_batch, tabulate
from untilt.report.drawable import Drawable
from untilt.settings import Settings
from untilt.verify.bootstrap import interval, resampled

from .patching import align, from_donors, query_pairs

SITES = {"residual": RESID_POST, "mlp": MLP_OUT, "attention": ATTN_OUT}
PLACES = ("earlier subject tokens", "last subject token", "next token", "further tokens", "answer position")
# ROME restores 10 of GPT-2 XL's 48 MLPs at a time.
WINDOW_SHARE = 0.2


class TraceOptions(Settings):
    corruption: Literal["noise", "swap"] = "noise"
    samples: PositiveInt = 10
    noise: PositiveFloat = 3.0
    window: PositiveInt | None = None
    seed: int = 0
    sites: list[Literal["residual", "mlp", "attention"]] = ["residual", "mlp", "attention"]
    subject_only: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Drawable):
    bias: TokenBias
    corruption: str
    window: int
    places: list[str]
    """The tokens of one prompt, or the places in many."""
    total: float
    """How far corrupting the subject moves the score."""
    effects: dict[str, Float[Tensor, "place layer"]]
    """For `residual`, `mlp` and `attention`: how much of that comes back."""
    intervals: dict[str, Float[Tensor, "2 place layer"]]

    def to_frame(self) -> pandas.DataFrame:
        """A row for each site, place and layer."""
        rows = [
            (site, row, place, layer, float(effects[row, layer]), *self.intervals[site][:, row, layer].tolist())
            for site, effects in self.effects.items()
            for row, place in enumerate(self.places)
            for layer in range(effects.shape[1])
        ]
        return pandas.DataFrame(rows, columns=["site", "position", "token", "layer", "effect", "low", "high"])

    def to_json(self) -> dict[str, Any]:
        about = {
            "corruption": self.corruption,
            "window": self.window,
            "examples": len(self.bias),
            "places": self.places,
        }
        about["by_token"] = not set(self.places) <= set(PLACES)
        effects = {site: values.tolist() for site, values in self.effects.items()}
        return {"bias": self.bias.summary(), "tracing": about | {"total": self.total, "effects": effects}}


def trace(model: Any, bias: TokenBias, **options: Any) -> Trace:
    """Traces one example token by token, or many by place: the subject's last token, the next one, and so on.

    Args:
        options: `corruption` is `noise` (`samples` draws of `noise` times the embeddings' std, from `seed`) or `swap`
            (the counterfactual prompt). MLPs and attention are restored `window` layers at a time. `sites` lists
            what is restored, and `subject_only` restores it at the subject's last token alone.
    """
    chosen, target, bias = TraceOptions.parse(options), bias.ready(model), bias.for_fitting()
    clean, swapped = query_pairs(target, bias)
    samples = chosen.samples if chosen.corruption == "noise" else 1
    window = chosen.window or max(2 * int(WINDOW_SHARE * target.architecture.n_layers / 2) + 1, 1)
    asked = {prompt.tokens[: prompt.answer_from + 1] for prompt in clean[0].prompts}
    by_token = len(bias) == 1 and len(asked) == 1 and not chosen.subject_only
    corrupted, others = (clean, swapped) if chosen.corruption == "noise" else (swapped, clean)
    places = _token_names(target, corrupted[0]) if by_token else list(PLACES[1:2] if chosen.subject_only else PLACES)
    tracer = _Tracer(
        target, bias, chosen, window, len(places), by_token, _repeated(clean, samples), _repeated(others, samples)
    )

    sites: list[str] = [name for name in chosen.sites if SITES[name] in target.architecture.block_sites]
    lost, regained = (
        torch.zeros(len(bias)),
        torch.zeros(len(bias), len(sites), len(places), target.architecture.n_layers),
    )
    wanted = bias.scores(tabulate(target, clean))
    with torch.no_grad():
        queries = _repeated(corrupted, samples)
        work = partial(tracer.restored_scores, [SITES[name] for name in sites])
        for batch, (base, restored) in each_batch(
            target, queries, work, label="Tracing", total=len(queries), apart="prompts"
        ):
            examples = torch.tensor(batch.indices) // samples
            lost.index_add_(0, examples, (wanted[examples] - base) / samples)
            regained.index_add_(0, examples, (restored - base[:, None, None, None]) / samples)
    # Subjects tilt the score both ways. Each is counted in its own direction, or they would cancel.
    towards = (regained * lost.sign()[:, None, None, None]).double()
    draws = resampled(lambda weights: {"mean": weighted_mean(towards, weights)}, bias.bootstrap_clusters())["mean"]
    effects, intervals = (
        dict(zip(sites, draws[0], strict=True)),
        dict(zip(sites, interval(draws).unbind(1), strict=True)),
    )
    return Trace(bias, chosen.corruption, window, places, float(lost.abs().mean()), effects, intervals)


@dataclass(frozen=True)
class _Tracer:
    model: Model
    bias: TokenBias
    options: TraceOptions
    window: int
    places: int
    by_token: bool
    clean: Sequence[Query]
    others: Sequence[Query]
    """For each corrupted query, one that differs from it in the subject."""

    def restored_scores(
        self, sites: Sequence[str], batch: Batch
    ) -> tuple[Float[Tensor, "example"], Float[Tensor, "example site place layer"]]:
        layers = self.model.architecture.n_layers
        subject, place = self._subjects_and_places(batch)
        states = from_donors(
            self.model, batch, self.clean, [point(layer, site) for site in sites for layer in range(layers)]
        )
        touched = place.view_as(batch.tokens) == torch.arange(self.places, device=place.device)[:, None, None]

        def restore(name: str, activation: Tensor, layout: Layout) -> Tensor:
            here = place.to(activation.device)[layout.source] == layout.variant
            return torch.where(here[..., None], states.at(name, activation, layout), activation)

        def rerun(site: str, centre: int) -> Tensor:
            span = _span(site, centre, self.window, layers)
            hooks, first = {point(layer, site): partial(restore, point(layer, site)) for layer in span}, span[0]
            if site == RESID_POST and centre + 1 < layers:  # the same state, and one layer less to run
                hooks, first = {point(centre + 1, RESID_PRE): hooks[point(centre, site)]}, centre + 1
            return self.bias.scores(replay.rerun(hooks, self.places, layer=first, touched=touched)).T

        noise = {EMBED: self._noise(batch, subject)} if self.options.corruption == "noise" else {}
        with self.model.hooked(noise):
            replay = Replay(
                self.model, batch, normalise=self.bias.needs_normalising(batch), resume_layers=range(layers)
            )
            scores = [torch.stack([rerun(site, layer) for layer in range(layers)], dim=-1) for site in sites]
        return self.bias.scores(replay.clean).cpu(), torch.stack(scores, dim=1).cpu()

    def _subjects_and_places(self, batch: Batch) -> tuple[Bool[Tensor, "slot"], Int[Tensor, "slot"]]:
        subject, place = [False] * batch.tokens.numel(), [-1] * batch.tokens.numel()
        for index, query, slots in zip(batch.indices, batch.queries, batch.slots, strict=True):
            for number, (prompt, other) in enumerate(zip(query.prompts, self.others[index].prompts, strict=True)):
                differs = [not match.same for match in align(prompt.tokens, other.tokens)]
                read_at = [read.position for line in query.reads for read in line if read.prompt == number]
                for slot, own, name in zip(slots[number], differs, self._places(prompt, differs, read_at), strict=True):
                    subject[slot], place[slot] = own, name
        return torch.tensor(subject, device=batch.tokens.device), torch.tensor(place, device=batch.tokens.device)

    def _places(self, prompt: Prompt, differs: list[bool], read_at: list[int]) -> list[int]:
        """The row of the picture for each token, or -1 where restoring it can change nothing."""
        if not any(differs):
            return [-1] * len(differs)
        start = 0 if self.model.objective.sees_ahead else differs.index(True)
        if self.by_token:
            return [at if start <= at < self.places else -1 for at in range(len(differs))]
        last = len(differs) - 1 - differs[::-1].index(True)
        if self.options.subject_only:
            return [0 if at == last else -1 for at in range(len(differs))]
        named = {last + 1: 2, max(read_at): 4} | {at: 0 for at, own in enumerate(differs) if own} | {last: 1}
        return [named.get(at, 3 if at >= start else -1) for at in range(len(differs))]

    def _noise(self, batch: Batch, subject: Bool[Tensor, "slot"]) -> Any:
        """One draw for each sample of each example, the same in all its prompts and in every cell of the picture."""
        weight = self.model.module.get_input_embeddings().weight
        longest = max(query.longest for query in batch.queries)
        draws = torch.stack([noise_draw(self.options.seed, index, longest, weight.shape[1]) for index in batch.indices])
        layout = batch.layout.map(lambda values: values.flatten())
        noise = (
            draws.to(subject.device)[layout.example, layout.position]
            * subject[:, None]
            * self.options.noise
            * embedding_std(self.model)
        )
        return lambda embedded, rerun: embedded + noise.to(embedded.device)[rerun.source]


def noise_draw(seed: int, index: int, length: int, width: int) -> Float[Tensor, "position width"]:
    """Row by row, so that a longer draw begins with the shorter one and batching changes nothing."""
    generator = torch.Generator().manual_seed(hash((seed, index)) % 2**32)
    return torch.stack([torch.randn(width, generator=generator) for _ in range(length)])


def embedding_std(model: Model) -> float:
    """Through the module, since some scale what they look up."""
    if "embedding std" not in model.memo:
        embed = model.module_at(EMBED)
        with model.unedited(), torch.no_grad():
            tokens = torch.arange(0, len(embed.weight), max(len(embed.weight) // 4096, 1), device=model.device)
            model.memo["embedding std"] = float(embed.forward(tokens).float().std())
    return model.memo["embedding std"]


def _span(site: str, centre: int, window: int, layers: int) -> range:
    size = 1 if site == RESID_POST else window
    return range(max(centre - size // 2, 0), min(centre + (size + 1) // 2, layers))


def _repeated(queries: Sequence[Query], times: int) -> list[Query]:
    return [query for query in queries for _ in range(times)]


def _token_names(model: Model, query: Query) -> list[str]:
    prompt = query.prompts[0]
    return [model.tokenizer.decode([token]) for token in prompt.tokens[: prompt.answer_from + 1]]
