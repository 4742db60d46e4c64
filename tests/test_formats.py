"""Files that the first release wrote. They must open, whole, in every later one."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file

import untilt

FIRST = Path(__file__).parent / "formats" / "version-1"


def test_a_run_folder_opens_with_its_recipe_report_and_tensors(tmp_path):
    run, stored = untilt.Run.open(FIRST / "run"), load_file(FIRST / "run/edit.safetensors")
    assert [step.method for step in run.recipe.edits] == ["consistency", "steerfair", "ablate_heads"]
    assert run.report == json.loads((FIRST / "run/report.json").read_text())
    opened = {
        f"{index}.{name}": one
        for index, change in enumerate(run.edit.changes)
        for name, one in change.tensors().items()
    }
    assert opened.keys() == stored.keys() and all(torch.equal(opened[name], stored[name]) for name in stored)
    assert "agreement" in repr(run) and "ablate_heads" in run.to_html()
    before, after = run.generate("Which is it?", tiny.model("llama"), max_new_tokens=8, any_weights=True)
    assert before != after


def test_a_classifiers_edit_still_adds_what_it_added():
    network, inputs = torch.nn.Linear(3, 2), torch.tensor([1.0, 0, 2])
    before = network(inputs)
    with untilt.Edit.load(FIRST / "classifier").applied(network, any_weights=True):
        assert (network(inputs) - before).tolist() == pytest.approx([5, 14])


@pytest.mark.parametrize("kept", [0, 7, 200, -1])
def test_a_truncated_edit_is_refused(kept, tmp_path):
    file = Path(shutil.copy(FIRST / "run/edit.safetensors", tmp_path))
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(untilt.InputError, match="damaged"):
        untilt.Edit.load(file)
