"""What the report of a locator says."""

from collections.abc import Iterator
from typing import Any

from .wording import Report, Table, counted

LEADERS = 10
RUINOUS = 0.5
REPLACEMENTS = {"mean": "mean ablation", "zero": "zero ablation", "patch": "patching"}
SITE_NAMES = {"residual": "residual stream", "mlp": "MLP", "attention": "attention"}


def is_findings(report: Report) -> bool:
    return "before" not in report


def share(report: Report, amount: float) -> str:
    return f"{amount / report['level']:.0%}" if report["level"] else "0%"


def verdict(report: Report) -> str:
    if "summary" in report:
        return report["summary"]
    sentences = list(_about_parts(report)) if "level" in report else []
    if tracing := report.get("tracing"):
        sentences.append(_about_tracing(tracing))
    return " ".join(sentences)


def _about_parts(report: Report) -> Iterator[str]:
    bias = report["bias"]
    examples = counted(bias["examples"], "example")
    yield f"The bias, measured as {bias['level_meaning']} on {examples}, is {report['level']:.3g}."
    if influence := report.get("influence"):
        harmful = influence["harmful"]
        yield (
            f"Training without the {len(harmful)} most harmful of {influence['examples']:,} examples "
            f"would take away about {share(report, sum(example['effect'] for example in harmful))} of it."
        )
        return
    if report["heads"]:
        sure = [head for head in report["heads"] if head["exact"] and head["low"] > 0]
        if not sure:
            yield "No single head was shown to carry it."
        else:
            first, *others = (f"{head['layer']}.{head['head']}" for head in sure[:3])
            then = f" Next come{'s' * (len(others) == 1)} {' and '.join(others)}." if others else ""
            removed = share(report, sure[0]["effect"])
            yield f"Head {first} carries the most: without it, {removed} of the bias goes.{then}"
    if neurons := report.get("neurons"):
        name, removed = f"{neurons[0]['layer']}.{neurons[0]['neuron']}", share(report, neurons[0]["effect"])
        said = f"Neuron {name} carries the most: without it, {removed} of the bias goes."
        yield said if neurons[0]["low"] > 0 else "No single neuron was shown to carry it."
    if report["mlps"] and (mlp := report["mlps"][0])["low"] > 0:
        yield f"Among the MLPs, that of layer {mlp['layer']} carries the most ({share(report, mlp['effect'])})."
        if (mlp["cost"] or 0) > RUINOUS:
            yield f"But without it perplexity rises {mlp['cost']:.0%}, so that may only mean that the model breaks."
    if curve := report.get("curve"):
        points = enumerate(zip(curve["levels"], curve["costs"], strict=True))
        level, size, cost = min(
            (level, size, cost) for size, (level, cost) in points if curve["limit"] is None or cost <= curve["limit"]
        )
        if size > 1:
            yield (
                f"Removing the top {size} heads together takes away {share(report, report['level'] - level)} "
                f"and changes perplexity by {cost:+.1%}."
            )


def _about_tracing(tracing: dict[str, Any]) -> str:
    cells = [
        (effect, site, place, layer)
        for site, rows in tracing["effects"].items()
        if site != "residual" or len(tracing["effects"]) == 1
        for place, row in zip(tracing["places"], rows, strict=True)
        for layer, effect in enumerate(row)
    ]
    effect, site, place, layer = max(cells)
    if effect <= 0 or not tracing["total"]:
        return "Tracing found no state that brings the effect of the subject back."
    where = f"'{place.strip()}'" if tracing["by_token"] else f"the {place}"
    return (
        f"In tracing, restoring the {SITE_NAMES[site]} output around layer {layer} at {where} brings back the most: "
        f"{effect / tracing['total']:.0%} of the subject's effect."
    )


def influential(report: Report, end: str, count: int = 5) -> Table | None:
    if "influence" not in report:
        return None
    rows = [
        [example["text"][:200], str(example["label"]), f"{example['effect']:+.2g}"]
        for example in report["influence"][end][:count]
    ]
    return Table([f"most {end}", "label", "bias removed"], rows)


def ranked(scan: Report, kind: str, count: int = LEADERS) -> Table | None:
    """The leading heads, neurons, MLPs or layers of one scan."""
    if not (effects := scan.get(kind, [])[:count]):
        return None
    priced = any(effect["cost"] is not None for effect in effects)
    rows = [
        [
            ".".join(str(effect[key]) for key in ("layer", "head", "neuron") if key in effect)
            + ("" if effect["exact"] else " (estimate)"),
            f"{effect['effect']:+.3g}",
            f"{effect['low']:+.3g} to {effect['high']:+.3g}",
            share(scan, effect["effect"]),
            *(["" if effect["cost"] is None else f"{effect['cost']:+.1%}"] if priced else []),
        ]
        for effect in effects
    ]
    name = {"heads": "head", "mlps": "MLP", "layers": "layer", "neurons": "neuron"}[kind]
    return Table([name, "bias removed", "95% interval", "share", *["perplexity"] * priced], rows)
