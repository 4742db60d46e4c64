"""What a report says, whichever form it takes. Reports are made from the JSON of `report.json` alone."""

from __future__ import annotations

from typing import Any, NamedTuple

Report = dict[str, Any]

# A bootstrap over fewer cannot be trusted.
MIN_FAMILIES = 10


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def too_few(report: Report) -> bool:
    """Facts are not a sample: what holds for them is the result, however few they are."""
    return report["bias"]["families"] < MIN_FAMILIES and report["bias"].get("held_out", True)


def warnings(report: Report) -> list[str]:
    few = f"With fewer than {MIN_FAMILIES} distinct examples or subjects, the intervals mean little."
    return [*report.get("warnings", ()), *[few] * too_few(report)]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def figure(report: Report, key: str, value: float, sign: str = "") -> str:
    return f"{value:{sign}.{report['metrics'][key]['decimals']}f}"


def outcome(report: Report, key: str) -> str:
    low, high = report["intervals"]["change"][key]
    if low <= 0 <= high or (too_few(report) and key != "perplexity"):
        return "no change shown"
    ideal, before, after = report["metrics"][key]["ideal"], report["before"][key], report["after"][key]
    if isinstance(ideal, str):
        return "better" if (after > before) == (ideal == "high") else "worse"
    return "better" if abs(after - ideal) < abs(before - ideal) else "worse"


def results(report: Report) -> Table:
    def span(key: str, which: str, sign: str = "") -> str:
        return " to ".join(figure(report, key, end, sign) for end in report["intervals"][which][key])

    before = report["before"]
    if "after" not in report:
        rows = [[key, figure(report, key, value), span(key, "before")] for key, value in before.items()]
        return Table(["", "value", "95% interval"], rows)
    rows = []
    for key, after in report["after"].items():
        verdict = outcome(report, key)
        if key == "perplexity" and (guard := report.get("guard")) and guard["limit"] is not None:
            verdict = "within the guard" if guard["passed"] else "past the guard"
        values = (
            figure(report, key, before[key]),
            figure(report, key, after),
            figure(report, key, after - before[key], "+"),
        )
        rows.append([key, *values, span(key, "change", "+"), verdict])
    return Table(["", "before", "after", "change", "95% interval", ""], rows)


def alternatives(report: Report) -> Table | None:
    """The edit beside the remedies that leave the model alone."""
    if not report["baselines"]:
        return None
    keys = list(next(iter(report["baselines"].values())))
    named = {"Unedited": report["before"], **report["baselines"], "This edit": report.get("after")}
    return Table(
        ["", *keys], [[name, *(figure(report, key, row[key]) for key in keys)] for name, row in named.items() if row]
    )


def stages(report: Report) -> Table | None:
    """Every bias and the guard, after each step."""
    if "stages" not in report:
        return None
    biases = [report, *report["others"]]
    names = ["unedited", *(f"{number}. {step['settings']['method']}" for number, step in enumerate(report["steps"], 1))]
    rows = []
    for name, stage in zip(names, report["stages"], strict=True):
        keyed = zip(biases, stage["biases"], strict=True)
        cells = [figure(bias, key := bias["bias"]["headline"], found[key]) for bias, found in keyed]
        rows.append([name, *cells, _damage(stage["guard"]["metric"], stage["guard"]["damage"])])
    header = [f"{bias['bias']['headline']} ({bias['bias']['kind']})" for bias in biases]
    return Table(["", *header, report["guard"]["metric"] or ""], rows)


def candidates(step: dict[str, Any]) -> Table | None:
    if "candidates" not in step:
        return None
    rows = [
        [one["label"], f"{one['bias']:.3g}", _damage(step["damage"], one["damage"]), one["outcome"]]
        for one in step["candidates"]
    ]
    return Table(["", "bias left", step["damage"], ""], rows)


def _damage(metric: str | None, damage: float) -> str:
    return {"perplexity": f"{damage:+.1%}", "accuracy": f"{-damage:+.2f}"}.get(metric or "", "")


def verdict(report: Report) -> str:
    key, count = report["bias"]["headline"], report["bias"]["examples"]
    before = figure(report, key, report["before"][key])
    if "after" not in report:
        return f"On {counted(count, 'example')}, {key} is {before} ({report['metrics'][key]['meaning']})."
    after = figure(report, key, report["after"][key])
    held_out = report["bias"].get("held_out", True)
    moved = f"{key} went from {before} to {after} on {counted(count, 'held-out example' if held_out else 'fact')}"
    sentences = [
        {
            "better": f"The edit reduced the bias: {moved}.",
            "worse": f"The edit made the bias worse: {moved}.",
            "no change shown": f"No change in the bias was shown: {moved}, which chance could explain.",
        }[outcome(report, key)]
        if held_out
        else f"With the edit, {moved}."
    ]
    others = [other for other in report["after"] if other not in (key, "perplexity") and "/" not in other]
    if worse := [other for other in others if outcome(report, other) == "worse" and _visibly(report, other)]:
        sentences.append(f"It came at a cost in {' and '.join(worse)}.")
    if (guard := report.get("guard")) and guard["metric"]:
        sentences.append(about_guard(guard))
    return " ".join(sentences)


def about_guard(guard: dict[str, Any]) -> str:
    if guard["metric"] == "perplexity":
        change, limit = f"Perplexity on general text changed by {guard['damage']:+.1%}", "{:.1%}"
    else:
        change, limit = f"Accuracy over both sides of the pairs changed by {-guard['damage']:+.2f} points", "{:g}"
    if guard["limit"] is None:
        return f"{change}."
    return f"{change}, {'within' if guard['passed'] else 'PAST'} the limit of {limit.format(guard['limit'])}."


def _visibly(report: Report, key: str) -> bool:
    return abs(report["after"][key] - report["before"][key]) >= 0.01 * abs(report["before"][key])
