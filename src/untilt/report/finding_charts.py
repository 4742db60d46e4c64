"""The figures of the locators."""

from collections.abc import Iterator
from typing import Any

from plotly import graph_objects as go
from plotly.subplots import make_subplots

from .charts import AFTER, BEFORE, DIVERGING, Chart, canvas, curve_chart, label
from .findings import REPLACEMENTS, SITE_NAMES, ranked
from .grids import grid_chart
from .wording import Report, counted


def finding_charts(report: Report) -> Iterator[Chart]:
    if "heads" in report:
        yield from _scan(report)
    if "curve" in report:
        yield curve_chart(report["curve"], report["bias"]["level_meaning"])
    if "patching" in report:
        yield from _scan(report["patching"])
    if "tracing" in report:
        yield _tracing(report["tracing"])
    if "rules" in report:
        yield from _rules(report["rules"])
    yield from map(grid_chart, report.get("grids", ()))
    yield from map(_lines, report.get("lines", ()))


def _lines(lines: dict[str, Any]) -> Chart:
    series = zip(lines["series"].items(), (BEFORE, AFTER)[-len(lines["series"]) :], strict=True)
    traces = [go.Scatter(y=own, name=when, mode="lines+markers", line_color=colour) for (when, own), colour in series]
    figure = canvas(lines["x"], lines["y"], *traces)
    for name, level in lines["level"].items():
        figure.add_hline(level, line_dash="dot", annotation_text=name)
    return Chart(lines["title"], lines["caption"], figure)


def _scan(scan: Report) -> Iterator[Chart]:
    how = REPLACEMENTS[scan["replacement"]]
    if scan["heads"]:
        caption = "Red heads carry the bias: it falls without them. Blue ones work against it."
        if not all(head["exact"] for head in scan["heads"]):
            caption += " The leaders were knocked out. The rest are estimates by gradient, or within rounding."
        yield Chart(f"Heads, under {how}", caption, _heads(scan["heads"]), ranked(scan, "heads"))
    if scan.get("neurons"):
        named = {"before": scan.get("unedited_neurons"), "after": scan["neurons"]}
        bars = [_bars(own, when, BEFORE if when == "before" else AFTER) for when, own in named.items() if own]
        caption = "All were screened by gradient, and these leaders measured exactly. Bars show 95% intervals."
        figure = canvas("layer.neuron", "bias removed", *bars).update_xaxes(type="category")
        yield Chart(f"Neurons, under {how}", caption, figure, ranked(scan, "neurons"))
    if scan["mlps"] or scan["layers"]:
        bars = [
            _bars(scan[kind], name, colour)
            for kind, name, colour in (("mlps", "MLP", AFTER), ("layers", "whole layer", BEFORE))
        ]
        caption = "Bars show 95% intervals. Knocking out a large part can remove a bias just by breaking the model."
        figure = canvas("layer", "bias removed", *bars).update_xaxes(dtick=1)
        yield Chart(f"MLPs and layers, under {how}", caption, figure, ranked(scan, "mlps", 3))


def _heads(heads: list[dict[str, Any]]) -> go.Figure:
    def hover(head: dict[str, Any]) -> str:
        cost = "" if head["cost"] is None else f"<br>perplexity {head['cost']:+.1%}"
        span = f"{head['low']:+.3g} to {head['high']:+.3g}"
        kind = "exact" if head["exact"] else "estimate"
        return f"head {head['layer']}.{head['head']}: {head['effect']:+.3g} ({span}), {kind}{cost}"

    layer, head, effect = ([entry[key] for entry in heads] for key in ("layer", "head", "effect"))
    return _head_map(
        go.Heatmap(x=layer, y=head, z=effect, text=[*map(hover, heads)], hoverinfo="text", zmid=0, **DIVERGING),
        max(head) + 1,
    )


def _head_map(heat: go.Heatmap, heads: int) -> go.Figure:
    figure = canvas("layer", "head", heat.update(xgap=1, ygap=1), height=min(140 + 22 * heads, 700))
    return figure.update_xaxes(dtick=1, showgrid=False, zeroline=False).update_yaxes(
        dtick=1, autorange="reversed", showgrid=False, zeroline=False
    )


def _bars(effects: list[dict[str, Any]], name: str, colour: str) -> go.Bar:
    errors = {
        "array": [effect["high"] - effect["effect"] for effect in effects],
        "arrayminus": [effect["effect"] - effect["low"] for effect in effects],
        "thickness": 1,
        "width": 2,
    }
    costs = ["" if effect["cost"] is None else f"perplexity {effect['cost']:+.1%}" for effect in effects]
    x = [f"{effect['layer']}.{effect['neuron']}" if "neuron" in effect else effect["layer"] for effect in effects]
    return go.Bar(
        x=x, y=[effect["effect"] for effect in effects], error_y=errors, name=name, marker_color=colour, hovertext=costs
    )


def _tracing(tracing: dict[str, Any]) -> Chart:
    effects, places = tracing["effects"], tracing["places"]
    figure = make_subplots(
        cols=len(effects),
        shared_yaxes=True,
        horizontal_spacing=0.03,
        subplot_titles=[SITE_NAMES[site] for site in effects],
        figure=canvas("", "", height=150 + 30 * len(places)),
    )
    for column, rows in enumerate(effects.values(), start=1):
        shares = [[effect / (tracing["total"] or 1) for effect in row] for row in rows]
        figure.add_heatmap(
            z=shares, coloraxis="coloraxis", hovertemplate="layer %{x}: %{z:.0%}<extra></extra>", row=1, col=column
        )
    figure.update_layout(coloraxis={**DIVERGING, "cmid": 0, "colorbar": {"tickformat": ".0%"}})
    figure.update_xaxes(title_text="layer", showgrid=False, zeroline=False)
    figure.update_yaxes(
        tickvals=list(range(len(places))),
        ticktext=[*map(label, places)],
        autorange="reversed",
        showgrid=False,
        zeroline=False,
    )
    corrupted = "drowned in noise" if tracing["corruption"] == "noise" else "swapped for its counterfactual"
    caption = (
        f"The subject is {corrupted}, and one state is restored. Colour shows how much of the subject's effect "
        f"comes back, over {counted(tracing['examples'], 'example')}. "
        f"MLPs and attention are restored {tracing['window']} at a time."
    )
    return Chart("Causal tracing", caption, figure)


def _rules(rules: dict[str, Any]) -> Iterator[Chart]:
    hover = "head %{x}.%{y}: %{z:.0%}<extra></extra>"
    heat = go.Heatmap(
        z=rules["explained"], transpose=True, colorscale="Reds", hovertemplate=hover, colorbar_tickformat=".0%"
    )
    caption = (
        "The share of a head's variance along the direction of a rule such as “always pick the first”. "
        "SteerFair steers the darkest."
    )
    yield Chart("SteerFair's explained variance", caption, _head_map(heat, len(rules["explained"][0])))
    dots = [
        go.Scatter(x=x, y=y, mode="markers", name=f"always position {rule}", marker={"size": 6, "opacity": 0.7})
        for rule, (x, y) in enumerate(rules["demonstrations"], start=1)
    ]
    caption = "Each dot is one demonstration. Of all heads, this one keeps the rules furthest apart."
    yield Chart(
        f"The rules in head {rules['head']}", caption, canvas("first principal component", "second", *dots, height=420)
    )
