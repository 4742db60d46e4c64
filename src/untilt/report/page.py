"""The report as one HTML page."""

from __future__ import annotations

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from untilt.report import wording
from untilt.report.charts import charts

_templates = Environment(loader=PackageLoader("untilt.report"), autoescape=True, undefined=StrictUndefined)


def render(report: wording.Report, *, offline: bool) -> str:
    """An offline page carries plotly's 5 MB of script. The other kind fetches it, which keeps notebooks small."""
    drawn = []
    for index, chart in enumerate(charts(report)):
        script = (True if offline else "cdn") if index == 0 else False
        config = {"displaylogo": False, "responsive": True}
        plot = chart.figure.to_html(full_html=False, include_plotlyjs=script, div_id=f"chart-{index}", config=config)
        drawn.append((chart, Markup(plot)))
    return _templates.get_template("report.html").render(report=report, wording=wording, charts=drawn)
