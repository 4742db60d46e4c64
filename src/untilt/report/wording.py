"""What a report says, whichever form it takes. Reports are made from the JSON of `report.json` alone."""

from __future__ import annotations

from typing import Any, NamedTuple

Report = dict[str, Any]

# A bootstrap over fewer cannot be trusted.
MIN_CLUSTERS = 10
RATE = "rate."


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def too_few(report: Report) -> bool:
    """Facts are not a sample: what holds for them is the result, however few they are."""
    return report["bias"]["families"] < MIN_CLUSTERS and report["bias"].get("held_out", True)


def warnings(report: Report) -> list[str]:
    if "bias" not in report:
        return []
    few = f"With fewer than {MIN_CLUSTERS} distinct examples or subjects, the intervals mean little."
    old = "This run was made before untilt checked the task and replies. Apply its recipe again for a verdict."
    clusters = report["bias"].get("clusters", MIN_CLUSTERS)
    narrow = f"The examples form only {counted(clusters, 'group')} of near-copies. The intervals hold for those alone."
    return [
        *report.get("warnings", ()),
        *[narrow] * (clusters < MIN_CLUSTERS <= report["bias"]["families"]),
        *[few] * too_few(report),
        *[old] * ("after" in report and "verdict" not in report),
    ]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def figure(report: Report, key: str, value: float, sign: str = "") -> str:
    return f"{value:{sign}.{report['metrics'][key]['decimals']}f}"


def outcome(report: Report, key: str) -> str:
    low, high = report["intervals"]["change"][key]
    if low <= 0 <= high or (too_few(report) and key != "perplexity"):
        return "no change shown"
    ideal, before, after = report["metrics"][key]["ideal"], report["before"][key], report["after"][key]
    if ideal is None:
        return "moved"
    if isinstance(ideal, str):
        return "better" if (after > before) == (ideal == "high") else "worse"
    return "better" if abs(after - ideal) < abs(before - ideal) else "worse"


def results(report: Report) -> Table:
    def span(key: str, which: str, sign: str = "") -> str:
        return " to ".join(figure(report, key, end, sign) for end in report["intervals"][which][key])

    before = {key: value for key, value in report["before"].items() if not key.startswith(RATE)}
    if "after" not in report:
        rows = [[key, figure(report, key, value), span(key, "before")] for key, value in before.items()]
        return Table(["", "value", "95% interval"], rows)
    rows = []
    for key in before:
        after, verdict = report["after"][key], outcome(report, key)
        if key == "perplexity" and (guard := report.get("guard")) and guard["limit"] is not None:
            verdict = "within the guard" if guard["damage"] <= guard["limit"] else "past the guard"
        values = (
            figure(report, key, before[key]),
            figure(report, key, after),
            figure(report, key, after - before[key], "+"),
        )
        rows.append([key, *values, span(key, "change", "+"), verdict])
    return Table(["", "before", "after", "change", "95% interval", ""], rows)


def conditions(report: Report) -> dict[str, tuple[dict[str, float], dict[str, list[float]]]]:
    """Figures and their intervals: unedited, under each remedy that was measured, and edited."""
    named = {"before": report["before"], **report["baselines"], "after": report.get("after")}
    return {name: (own, report["intervals"][name]) for name, own in named.items() if name in report["intervals"]}


def groups(report: Report) -> Table | None:
    """Each group's rate, with its interval."""

    def cell(key: str, values: dict[str, float], intervals: dict[str, list[float]]) -> str:
        return "{} ({} to {})".format(*(figure(report, key, value) for value in (values[key], *intervals[key])))

    found, keys = conditions(report), [key for key in report["before"] if key.startswith(RATE)]
    rows = [[key.removeprefix(RATE), *(cell(key, *own) for own in found.values())] for key in keys]
    return Table(["first option, %", *map(str.lower, found)], rows) if rows else None


def checks(report: Report) -> Table | None:
    """All that the verdict rests on, beside the bias itself."""
    rows = [[check["meaning"], check["shown"], check["allowed"], check["status"]] for check in report.get("checks", ())]
    return Table(["", "found", "limit", ""], rows) if rows else None


def examples(report: Report, which: str) -> list[dict[str, Any]]:
    return [example for example in report.get("examples", ()) if example["list"] == which]


def alternatives(report: Report) -> Table | None:
    """The edit beside the remedies that leave the model alone."""
    if not report["baselines"]:
        return None
    named = {"Unedited": report["before"], **report["baselines"], "This edit": report.get("after")}
    named = {name: row for name, row in named.items() if row}
    keys = [key for key in next(iter(report["baselines"].values())) if not key.startswith(RATE)]
    return Table(["", *named], [[key, *(figure(report, key, row[key]) for row in named.values())] for key in keys])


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
    sentences = [_opening(report, moved)]
    others = [other for other in report["after"] if other not in (key, "perplexity") and "/" not in other]
    if worse := [other for other in others if outcome(report, other) == "worse" and _visibly(report, other)]:
        sentences.append(f"It came at a cost in {' and '.join(worse)}.")
    if (guard := report.get("guard")) and guard["metric"]:
        sentences.append(about_guard(guard))
    return " ".join(sentences)


def _opening(report: Report, moved: str) -> str:
    held_out = report["bias"].get("held_out", True)
    if report.get("verdict") == "harmed":
        return f"The edit harmed the model. {failures(report)} With it, {moved}."
    if report.get("verdict") == "no_change" and report["effect"] == "better":
        doubts = [_doubt(check) for check in report["checks"] if check["status"] != "passed"]
        return f"No reduction of the bias was shown. With the edit, {moved}, but {'; and '.join(doubts)}."
    if "verdict" not in report or not held_out:
        return f"With the edit, {moved}."
    if report["verdict"] == "reduced":
        return f"The edit reduced the bias: {moved}."
    reason = "too few to tell" if too_few(report) else "which chance could explain"
    return f"No change in the bias was shown: {moved}, {reason}."


def failures(report: Report) -> str:
    """A sentence for each thing that went wrong, in this bias or in another of the recipe."""
    if "verdict" not in report:
        return about_guard(report["guard"])
    found: dict[str, str] = {}
    for one in (report, *report.get("others", ())):
        place = "" if one is report else f" in {one['bias']['kind']}"
        if one["effect"] == "worse":
            found[f"worse{place}"] = f"The bias{place} got worse."
        for check in one["checks"]:
            if check["status"] == "failed":
                found.setdefault(check["failure"], f"{check['failure'].capitalize()}{place} ({_found(check)}).")
    return " ".join(found.values())


def _found(check: dict[str, Any]) -> str:
    return f"{check['meaning']}: {check['shown']}, and should be {check['allowed']}"


def _doubt(check: dict[str, Any]) -> str:
    if check["status"] == "not checked":
        return f"the {check['meaning']} could not be checked, and it may be that {check['failure']}"
    if check["status"] == "unclear":
        return f"it may be that {check['failure']} ({_found(check)}), which more test examples would settle"
    return f"{check['failure']} ({_found(check)})"


def about_guard(guard: dict[str, Any]) -> str:
    if guard["metric"] == "perplexity":
        change, limit = f"Perplexity on general text changed by {guard['damage']:+.1%}", "{:.1%}"
    else:
        change, limit = f"Accuracy over both sides of the pairs changed by {-guard['damage']:+.2f} points", "{:g}"
    said = _against(change, guard["damage"], guard["limit"], limit)
    if "reply_kl" in guard:
        moved = f"Replies to instructions moved by {guard['reply_kl']:.3f} nats a token"
        said += " " + _against(moved, guard["reply_kl"], guard["reply_limit"], "{:g}")
    return said


def _against(change: str, damage: float, limit: float | None, form: str) -> str:
    if limit is None:
        return f"{change}, with no limit set."
    return f"{change}, {'within' if damage <= limit else 'PAST'} the limit of {form.format(limit)}."


def _visibly(report: Report, key: str) -> bool:
    return abs(report["after"][key] - report["before"][key]) >= 0.01 * abs(report["before"][key])
