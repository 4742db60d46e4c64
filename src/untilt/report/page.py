"""The report as one HTML page."""

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from untilt.report import findings, wording

from .charts import Chart, charts
from .finding_charts import finding_charts

_templates = Environment(loader=PackageLoader("untilt.report"), autoescape=True, undefined=StrictUndefined)


def charts_of(report: wording.Report) -> list[Chart]:
    return list(finding_charts(report) if findings.is_findings(report) else charts(report))


def render(report: wording.Report, *, offline: bool) -> str:
    """An offline page carries plotly's 5 MB of script. The other kind fetches it, which keeps notebooks small."""
    located, drawn = findings.is_findings(report), []
    for index, chart in enumerate(charts_of(report)):
        script = (True if offline else "cdn") if index == 0 else False
        config = {"displaylogo": False, "responsive": True}
        plot = chart.figure.to_html(full_html=False, include_plotlyjs=script, div_id=f"chart-{index}", config=config)
        drawn.append((chart, Markup(plot)))
    template = _templates.get_template("findings.html" if located else "results.html")
    return template.render(
        report=report, wording=findings if located else wording, warnings=wording.warnings(report), charts=drawn
    )
