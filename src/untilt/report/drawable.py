"""Lets a result show itself in a terminal, in a notebook and as a page."""

import html
import io
from abc import ABC, abstractmethod

from rich.console import Console
lazy from plotly.graph_objects import Figure

from untilt.report import terminal
lazy from untilt.report.page import charts_of, render

from .wording import Report


class Drawable(ABC):
    @abstractmethod
    def to_json(self) -> Report:
        """The result in the layout of `report.json`."""

    def charts(self) -> dict[str, Figure]:
        """The report's plotly figures by their titles, to show, restyle or save one by one."""
        found, look = dict[str, Figure](), {"title": {"x": 0.01, "y": 0.98, "yanchor": "top"}, "margin_t": 70}
        for chart in charts_of(self.to_json()):
            title = f"{chart.title} ({len(found) + 1})" if chart.title in found else chart.title
            found[title] = chart.figure.update_layout(look, title_text=title)
        return found

    def to_html(self) -> str:
        """One page that needs nothing else, not even a connection."""
        return render(self.to_json(), offline=True)

    def _repr_html_(self) -> str:
        # In a frame, the page's styles and the notebook's leave each other alone.
        page = html.escape(render(self.to_json(), offline=False))
        return f'<iframe srcdoc="{page}" style="width: 100%; height: 640px; border: 0"></iframe>'

    def __repr__(self) -> str:
        text = io.StringIO()
        terminal.show(self.to_json(), Console(file=text, width=100, force_jupyter=False, color_system=None))
        return text.getvalue().rstrip()
