"""Runs the tutorials, or the named ones, with an empty cache, and saves their outputs. It needs Chromium.

Charts are saved as pictures, which show wherever a notebook is viewed.
"""

import base64
import io
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image
from playwright.sync_api import sync_playwright
from plotly import graph_objects as go

FOLDER = Path(__file__).parents[1] / "docs" / "tutorials"
CHART = "application/vnd.plotly.v1+json"


def picture(chart):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(device_scale_factor=1.5)
        page.set_content(go.Figure(chart["data"], chart["layout"]).to_html(div_id="chart", default_width="780px"))
        taken = Image.open(io.BytesIO(page.locator("#chart").screenshot()))
    taken.quantize().save(file := io.BytesIO(), "PNG", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def lasting(outputs):
    """Without progress bars and scripts."""
    for output in outputs:
        if chart := output.get("data", {}).get(CHART):
            about = chart["layout"].get("title", {}).get("text", "A chart")
            yield nbformat.v4.new_output("display_data", {"image/png": picture(chart), "text/plain": about})
        elif output.output_type == "execute_result":
            yield nbformat.from_dict(output | {"data": {"text/plain": output.data["text/plain"]}})
        elif output.get("name") == "stdout":
            yield output


for path in [FOLDER / f"{name}.ipynb" for name in sys.argv[1:]] or sorted(FOLDER.glob("*.ipynb")):
    notebook, started = nbformat.read(path, as_version=4), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        client = NotebookClient(notebook, record_timing=False, coalesce_streams=True, store_widget_state=False)
        settings = {"UNTILT_CACHE": f"{scratch}/cache", "PLOTLY_RENDERER": "plotly_mimetype"}
        client.execute(cwd=scratch, env=os.environ | settings)
    print(f"{path.stem}: {time.monotonic() - started:.0f} s")
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = list(lasting(cell.outputs))
    nbformat.write(notebook, path)
