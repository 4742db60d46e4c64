"""The docs, as far as they can be held to the code."""

import re
from pathlib import Path

import nbformat
import pytest
import reference
import tiny

import untilt

ROOT = Path(__file__).parents[1]


def test_the_references_are_those_that_the_code_gives():
    for path, text in reference.pages().items():
        assert path.read_text(encoding="utf-8") == text, "run python tools/reference.py"


def test_each_fault_that_is_ruled_out_has_its_test():
    table = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").partition("## Faults that are ruled out")[2]
    tests = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "tests").glob("test_*.py"))
    rows = [re.findall(r"`(test_\w+)`", row) for row in table.splitlines() if row.startswith("|")][2:]
    assert rows and all(rows)
    assert [name for row in rows for name in row if f"def {name}(" not in tests] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/tutorials/*.ipynb")), ids=lambda path: path.stem)
def test_a_tutorial_runs_from_top_to_bottom(path, tmp_path, monkeypatch):
    """On a tiny model, in place of each that it would download. tools/tutorials.py runs the real ones."""
    folder, load = tmp_path / "tiny", untilt.load
    tiny.module("llama", max_position_embeddings=1024).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(untilt, "load", lambda model: load(folder if isinstance(model, str) else model))
    cells, names = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"], {}
    for cell in cells:
        exec(cell.source, names)
    assert isinstance(names["edit"], untilt.Edit) and names["before"].keys() == names["after"].keys()
    assert any("image/png" in output.get("data", {}) for cell in cells for output in cell.outputs)
