"""`locate`: every locator that applies, in one result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import PositiveInt

from untilt.biases import Bias, ClassifierBias, Contrasts, TokenBias
from untilt.errors import InputError
from untilt.model import MLP_POST, Model, ModelSpec
from untilt.model.cache import before_and
from untilt.settings import Settings
from untilt.verify.guard import DEFAULT_GUARD, Guard

from .effects import Experiment, loss_rises
from .examples import explain
from .parts import all_parts, everywhere, points_of
from .patching import NoCounterfactualError
from .rules import rule_picture
from .scan import VERIFIED, Effect, Scan, general_ablation_values, leading_neurons, prepare, run_scan
from .tracing import Trace, trace

# These budgets keep `locate` to a few minutes on a CPU.
SCAN_TOKENS = 4096
MIN_TRACED = 4
CURVE_HEADS = 10
CURVE_TOKENS = 4096
EXAMPLES_SHOWN = 10


class Locate(Settings):
    """What `edit locate` looks at."""

    parts: Literal["heads", "neurons"] = "heads"
    """`heads` goes with MLPs, layers and tokens. `neurons` looks at those of the MLPs alone."""
    examples: PositiveInt | None = None
    """How many examples to use. By default about 4,000 tokens' worth, and at least 32. Tracing takes a quarter."""
    replacement: Literal["mean", "zero"] = "mean"
    """What an ablated part is replaced by."""
    verify: PositiveInt | Literal["all"] = VERIFIED
    """How many of the heads or neurons that the gradient favours are then measured exactly."""
    patching: bool = True
    """Whether to repeat the scan with activations from counterfactual prompts."""
    tracing: Literal["swap", "noise", False] = "swap"
    """How causal tracing corrupts the subject. `noise` is ROME's way, and takes ten times as long."""

    def check(self, model: Any) -> None:
        if self.parts == "neurons":
            if not isinstance(model, ModelSpec) or MLP_POST not in model.architecture.block_sites:
                raise InputError("`parts: neurons` needs a language model with one MLP in a layer.")
            if self.verify == "all":
                raise InputError("There are too many neurons to measure each exactly. Give `verify` a number.")


@dataclass(frozen=True, eq=False, repr=False)
class Findings(Scan):
    """The scan under ablation, and what the other locators found."""

    patching: Scan | None = None
    tracing: Trace | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    """The curve of bias against damage, the most biased examples, SteerFair's rules and notes, as JSON."""

    def to_json(self) -> dict[str, Any]:
        report = super().to_json() | self.extras
        if self.patching is not None:
            report["patching"] = {key: value for key, value in self.patching.to_json().items() if key != "bias"}
        return report | ({"tracing": self.tracing.to_json()["tracing"]} if self.tracing is not None else {})


def locate(model: Any, bias: Bias, *, guard: Guard | None = DEFAULT_GUARD, seed: int = 0, **options: Any) -> Any:
    """Shows which heads, MLPs, layers and tokens carry a bias, as `Findings`. For a classifier, see `explain`.

    Args:
        guard: Its text shows what removing a part costs the model. None leaves the costs out.
        options: The keys of a recipe's `locate` section.
    """
    if isinstance(bias, ClassifierBias):
        return explain(model, bias.as_pairs())
    assert isinstance(bias, TokenBias)
    chosen, target = Locate.parse(options), bias.ready(model)
    chosen.check(target)
    sample = bias.for_fitting().affordable(target, SCAN_TOKENS, seed, chosen.examples)
    if chosen.parts == "neurons":
        return _neurons(target, sample, chosen, guard, _notes(bias, sample))
    parts = [part for kind in ("head", "mlp", "layer") for part in all_parts(target.architecture, kind)]
    experiment = prepare(target, sample, chosen.replacement, points_of(parts))
    ablated = run_scan(experiment, chosen.replacement, parts, chosen.verify)
    extras: dict[str, Any] = {"examples": _most_biased(ablated), "notes": _notes(bias, sample)}
    effects = ablated.effects
    if guard is not None:
        values = general_ablation_values(target, guard, chosen.replacement, points_of(parts))
        as_an_edit = replace(experiment, substitution=everywhere(values))
        effects = _with_costs(as_an_edit, guard, effects)
        extras["curve"] = _curve(as_an_edit, guard, ablated.of_kind("head"))
    if isinstance(sample, Contrasts) and not target.objective.sees_ahead and target.architecture.has_one_head_size:
        extras["rules"] = rule_picture(target, sample)
    patched = traced = None
    try:
        if chosen.patching:
            patched = run_scan(prepare(target, sample, "patch", points_of(parts)), "patch", parts, chosen.verify)
        if chosen.tracing:
            traced = trace(
                target, sample.sample(max(len(sample) // 4, MIN_TRACED), seed), corruption=chosen.tracing, seed=seed
            )
    except NoCounterfactualError as error:
        extras["notes"].append(str(error))
    return Findings(sample, ablated.replacement, ablated.scores, ablated.level, effects, patched, traced, extras)


def _notes(bias: Bias, sample: Bias) -> list[str]:
    used = f"A random {len(sample):,} of the {len(bias):,} examples were used. `locate.examples` sets this."
    return [*bias.notes, *[used] * (len(sample) < len(bias))]


def _neurons(model: Model, bias: TokenBias, chosen: Locate, guard: Guard | None, notes: list[str]) -> Findings:
    """Under an edit, the unedited model's leaders are measured too, in both."""
    points = model.architecture.points(MLP_POST)

    def experiment() -> Experiment:
        return prepare(model, bias, chosen.replacement, points)

    now, count = experiment(), int(chosen.verify)
    then = before_and(model, now, experiment).get("before", now)
    leaders = before_and(model, leading_neurons(now, count), lambda: leading_neurons(then, count))
    parts = list(dict.fromkeys(part for own in leaders.values() for part in own))
    found = run_scan(now, chosen.replacement, parts, "all")
    scans = before_and(model, found, lambda: run_scan(then, chosen.replacement, parts, "all"))
    extras, effects = {"examples": _most_biased(found), "notes": notes}, found.effects
    if "before" in scans:
        extras["unedited_neurons"] = scans["before"].to_json()["neurons"]
    if guard is not None:
        values = everywhere(general_ablation_values(model, guard, chosen.replacement, points))
        effects = _with_costs(Experiment(model, bias, [], values), guard, effects)
    return Findings(bias, found.replacement, found.scores, found.level, effects, extras=extras)


def _with_costs(experiment: Experiment, guard: Guard, effects: Sequence[Effect]) -> list[Effect]:
    if not (measured := [effect.part for effect in effects if effect.exact]):
        return list(effects)
    sets = [[part] for part in measured]
    rises = loss_rises(experiment.model, guard, sets, experiment.substitution, label="Weighing what each part costs")
    costs = dict(zip(measured, rises.mean(-1).expm1().tolist(), strict=True))
    return [effect._replace(cost=costs.get(effect.part)) for effect in effects]


def _curve(experiment: Experiment, guard: Guard, heads: Sequence[Effect]) -> dict[str, Any]:
    """Bias and damage as the leading heads go, one after another, as `ablate_heads` would remove them."""
    leaders = [effect.part for effect in heads[:CURVE_HEADS]]
    sets = [leaders[:size] for size in range(1, len(leaders) + 1)]
    rises = loss_rises(experiment.model, guard, sets, experiment.substitution, CURVE_TOKENS, "Weighing sets of heads")
    return {
        "labels": [f"+{part.layer}.{part.head}" for part in leaders],
        "levels": experiment.bias.level_of(experiment.exact(sets, "Knocking out sets of heads")).tolist(),
        "costs": [0, *rises.mean(-1).expm1().tolist()],
        "limit": guard.max_perplexity_increase,
    }


def _most_biased(scan: Scan) -> list[dict[str, Any]]:
    worst = scan.bias.extremes(scan.scores).argsort(descending=True, stable=True)[:EXAMPLES_SHOWN].tolist()
    return [
        {"text": scan.bias.describe_example(scan.bias.examples[index]), "score": float(scan.scores[index])}
        for index in worst
    ]
