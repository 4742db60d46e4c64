"""Heat maps of what happens inside a model, before beside after."""

from typing import Any

from plotly.subplots import make_subplots

from .charts import DIVERGING, Chart, canvas, label

ROW_HEIGHT, MAX_HEIGHT = 22, 800


def _shown(token: str) -> str:
    return label(token.replace("\n", "⏎"))


def grid_chart(grid: dict[str, Any]) -> Chart:
    """`panels` has `values` by row and column, and perhaps `words` to write into the cells."""
    rows, columns, panels = grid["rows"], grid["columns"], grid["panels"]
    figure = make_subplots(
        cols=len(panels),
        shared_yaxes=True,
        horizontal_spacing=0.03,
        subplot_titles=list(panels) if len(panels) > 1 else None,
        figure=canvas("", grid["y"], height=min(200 + ROW_HEIGHT * len(rows), MAX_HEIGHT)),
    )
    for place, panel in enumerate(panels.values(), start=1):
        words = [[*map(_shown, row)] for row in panel.get("words", ())]
        written = {"text": words, "texttemplate": "%{text}"} if words else {}
        hover = "%{text} " * bool(words) + "%{z:.3g}<extra></extra>"
        figure.add_heatmap(z=panel["values"], coloraxis="coloraxis", hovertemplate=hover, row=1, col=place, **written)
    # By number, since plotly would merge the cells of a token that occurs twice.
    across, down = ({"tickvals": [*range(len(own))], "ticktext": [*map(_shown, own)]} for own in (columns, rows))
    figure.update_layout(coloraxis={**DIVERGING, "cmid": 0} if grid.get("diverging") else {"colorscale": "Blues"})
    figure.update_xaxes(title_text=grid["x"], showgrid=False, zeroline=False, automargin=True, **across)
    figure.update_yaxes(autorange="reversed", showgrid=False, zeroline=False, **down)
    return Chart(grid["title"], grid["caption"], figure)
