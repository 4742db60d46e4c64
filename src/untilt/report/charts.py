"""The report's figures."""

from __future__ import annotations

import html
from collections.abc import Iterator
from typing import Any, NamedTuple

from plotly import graph_objects as go

from .wording import RATE, Report, Table, candidates, conditions

BEFORE, AFTER, REMEDY = "#9aa5b1", "#1565c0", "#c77700"
DIVERGING = {"colorscale": "RdBu", "reversescale": True}
# One ruinous head would squeeze all the useful points against the axis.
LIMITS_IN_VIEW = 5


class Chart(NamedTuple):
    title: str
    caption: str
    figure: go.Figure
    table: Table | None = None


def charts(report: Report) -> Iterator[Chart]:
    details = report["details"]
    if "accuracy_by_position" in details["before"]:
        caption = "An unbiased model is equally good wherever the right answer stands."
        yield Chart(
            "Accuracy by position of the right answer",
            caption,
            _bars(details, "accuracy_by_position", "% right", ".0f"),
        )
    if "picks_by_position" in details["before"]:
        caption = "Every option stands in every position once, so an unbiased model picks them all equally often."
        yield Chart(
            "Which position the model picks", caption, _bars(details, "picks_by_position", "share of answers", ".0%")
        )
    if rates := [key for key in report["before"] if key.startswith(RATE)]:
        yield _rates(report, rates)
    if "points" in report:
        yield _points(report)
    for step in report.get("steps", ()):
        if "search" in step:
            yield _search(step["settings"]["method"], step["search"])
        if "dose" in step:
            yield _dose(step["dose"])
        if "candidates" in step:
            yield _candidates(step)
        if "curve" in step:
            yield curve_chart(step["curve"], report["bias"]["level_meaning"])


def canvas(x: str, y: str, *traces: Any, height: int = 320) -> go.Figure:
    layout = {
        "height": height,
        "margin": {"l": 60, "r": 20, "t": 30, "b": 50},
        "font": {"family": "system-ui, sans-serif"},
        "xaxis": {"title": {"text": x}, "automargin": True},
        "yaxis": {"title": {"text": y}, "automargin": True, "gridcolor": "#e8ebef"},
        "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom"},
        "template": "none",
    }
    return go.Figure(traces, layout)


def label(text: str) -> str:
    """plotly reads tags in labels, and a user's text must stay text."""
    return html.escape(text, quote=False)


def curve_chart(curve: dict[str, Any], meaning: str) -> Chart:
    names = ["unedited", *curve["labels"]]
    sizes = [14 if size == curve.get("chosen") else 7 for size in range(len(names))]
    line = go.Scatter(
        x=curve["costs"],
        y=curve["levels"],
        text=names,
        mode="lines+markers+text",
        textposition="middle right",
        marker={"color": AFTER, "size": sizes, "opacity": 1},
        line_color=BEFORE,
        cliponaxis=False,
        hovertemplate="%{text}: bias %{y:.3g}, perplexity %{x:+.1%}<extra></extra>",
    )
    figure = canvas("change in perplexity", label(meaning), line, height=420).update_layout(margin_r=60)
    if curve["limit"] is not None:
        figure.add_vline(
            curve["limit"],
            line_dash="dot",
            line_color="#b3261e",
            annotation_text="guard",
            annotation_position="bottom left",
        )
    if far := bool(curve["limit"]) and max(curve["costs"]) > LIMITS_IN_VIEW * curve["limit"]:
        figure.update_xaxes(range=[min(curve["costs"]) - curve["limit"] / 4, LIMITS_IN_VIEW * curve["limit"]])
        figure.update_traces(cliponaxis=True)
    caption = "Each point removes more than the one before." + (
        " The large one was chosen." if "chosen" in curve else ""
    )
    caption += " Some lie off to the right: zoom out to see them." * far
    return Chart("Bias against damage", caption, figure.update_xaxes(tickformat="+.1%"))


def _rates(report: Report, keys: list[str]) -> Chart:
    dots, names = [], [label(key.removeprefix(RATE)) for key in keys]
    for name, (values, intervals) in conditions(report).items():
        below, above = ([abs(intervals[key][end] - values[key]) for key in keys] for end in (0, 1))
        look = {"color": {"before": BEFORE, "after": AFTER}.get(name, REMEDY), "size": 9}
        errors = {"array": above, "arrayminus": below, "thickness": 1, "width": 0}
        y = [values[key] for key in keys]
        dots.append(go.Scatter(x=names, y=y, error_y=errors, mode="markers", name=name.lower(), marker=look))
    figure = canvas("", "first option, %", *dots, height=400).update_layout(scattermode="group", scattergap=0.6)
    caption = "A fair model's dots of one colour are level with each other. Bars are 95% intervals over cases."
    return Chart("The rate of each group", caption, figure.update_xaxes(type="category"))


def _points(report: Report) -> Chart:
    points, total = report["points"], report["bias"]["examples"]
    ends = [min(points["before"] + points["after"]), max(points["before"] + points["after"])]
    traces = [go.Scatter(x=ends, y=ends, mode="lines", name="unchanged", line={"color": BEFORE, "dash": "dot"})]
    for name, worse, colour in (("fairer or as fair", False, AFTER), ("got worse", True, "#b3261e")):
        own = [index for index, flag in enumerate(points["worse"]) if flag == worse]
        x, y, text = ([points[key][index] for index in own] for key in ("before", "after", "text"))
        look = {"color": colour, "size": 6, "opacity": 0.6}
        traces.append(go.Scatter(x=x, y=y, text=[*map(label, text)], mode="markers", name=name, marker=look))
    caption = (
        f"Each dot is one example, and its score is {report['bias']['score_meaning']}. "
        f"{points['worse_in_all']:,} of {total:,} got worse."
    )
    caption += f" {len(points['text']):,} are drawn." * (len(points["text"]) < total)
    return Chart("Each example, before and after", caption, canvas("before", "after", *traces, height=440))


def _candidates(step: dict[str, Any]) -> Chart:
    looks = {
        "chosen": {"color": AFTER, "size": 18, "symbol": "star"},
        "tried": {"color": BEFORE, "size": 10},
        "refused": {"color": "#b3261e", "size": 9, "symbol": "x"},
    }
    dots = []
    for name, look in looks.items():
        own = [one for one in step["candidates"] if name == (one["outcome"] if one["outcome"] in looks else "refused")]
        x, y, text = ([one[key] for one in own] for key in ("damage", "bias", "label"))
        mode = "markers+text" if name == "chosen" else "markers"  # more labels would cover each other
        dots.append(go.Scatter(x=x, y=y, text=text, name=name, marker=look, mode=mode, textposition="top center"))
    is_text = step["damage"] == "perplexity"
    figure = canvas(
        "change in perplexity" if is_text else "points of accuracy lost", label(step["meaning"]), *dots, height=440
    )
    figure.update_traces(cliponaxis=False).update_xaxes(tickformat="+.1%" if is_text else "", zeroline=False)
    if step["limit"] is not None:
        figure.add_vline(step["limit"], line_dash="dot", line_color="#b3261e", annotation_text="guard")
    caption = (
        "Measured on examples held out from the fit set. A candidate displaces another only by a clear lead. "
        "Damage is a quick estimate here, and the choice then faces the whole guard."
    )
    return Chart("Bias against damage, for every candidate", caption, figure, candidates(step))


def _bars(details: dict[str, Any], key: str, unit: str, digits: str) -> go.Figure:
    bars = [
        go.Bar(
            x=list(range(1, len(found[key]) + 1)),
            y=found[key],
            name=when,
            marker_color=colour,
            texttemplate=f"%{{y:{digits}}}",
        )
        for (when, found), colour in zip(details.items(), (BEFORE, AFTER), strict=False)
    ]
    return canvas("position", unit, *bars).update_xaxes(dtick=1).update_yaxes(tickformat=digits)


def _dose(dose: dict[str, Any]) -> Chart:
    looks: Any = {"line_color": AFTER}, {"line": {"color": BEFORE, "dash": "dot"}, "yaxis": "y2"}
    curves = zip(dose["curves"].items(), looks, strict=False)
    lines = [go.Scatter(x=dose["alpha"], y=own, name=key, mode="lines+markers", **look) for (key, own), look in curves]
    figure = canvas("strength α", next(iter(dose["curves"])), *lines, height=380)
    mass = {"overlaying": "y", "side": "right", "title": {"text": "answer_mass"}, "rangemode": "tozero"}
    figure.update_layout(yaxis2=mass | {"showgrid": False}, margin_r=70)
    figure.add_vline(dose["chosen"], line_dash="dot", annotation_text="chosen")
    caption = (
        f"After layer {dose['layer']}, on examples held out from fitting. "
        "Where answer_mass falls, the model has begun to write something else."
    )
    return Chart("Dose and response", caption, figure)


def _search(method: str, search: dict[str, Any]) -> Chart:
    axis, title = ("layer", "layer") if "layer" in search else ("top_k", "heads steered, K")
    heat = go.Heatmap(
        x=[f"{alpha:g}" for alpha in search["alpha"]],
        y=[f"{count:g}" for count in search[axis]],
        z=search["values"],
        zmid=search["unedited"],
        colorscale="RdBu",
        texttemplate="%{z:.3~g}",
        hovertemplate=f"α = %{{x}}, {title} %{{y}}: {search['metric']} %{{z:.3f}}<extra></extra>",
    )
    figure = canvas("strength α", title, heat, height=420).update_xaxes(type="category").update_yaxes(type="category")
    for alpha, count in filter(None, [search["chosen"], *search["refused"]]):
        column, row = search["alpha"].index(alpha), search[axis].index(count)
        line = (
            {"color": "black", "width": 1, "dash": "dot"}
            if [alpha, count] != list(search["chosen"] or ())
            else {"color": "black", "width": 3}
        )
        figure.add_shape(type="rect", x0=column - 0.47, x1=column + 0.47, y0=row - 0.47, y1=row + 0.47, line=line)
    caption = (
        f"{search['metric'].capitalize()} on examples held out from fitting. Blue is above the unedited model's "
        f"{search['unedited']:.3g}. A bold frame marks the choice, and a dotted one what broke the guard."
    )
    return Chart(f"The search of {method}", caption, figure)
