"""Two processes under `accelerate launch` against one."""

import os
import socket
import subprocess
import sys

import pytest
from test_composition import OCCUPATIONS
from torch.testing import assert_close

import untilt

FACTS = {"kind": "facts", "fit": "bundled:facts.csv", "chat": False}
STEPS = [
    {"method": "steerfair", "alpha": [0.1, 1], "top_k": [2, 6]},
    {"method": "steerfair", "alpha": 0.5, "top_k": 4},
    {"method": "influence", "statistics_tokens": 3000, "bias": OCCUPATIONS | {"fit": "bundled:occupations.txt"}},
    {"method": "memit", "statistics_tokens": 3000, "steps": 4, "layers": [0, 1], "bias": FACTS},
]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def test_two_processes_give_the_edit_and_the_report_of_one(recipe, tmp_path):
    plan = recipe(edits=STEPS, guard={"tokens": 2048, "max_perplexity_increase": None})
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    command = [*launch, "--main_process_port", free_port(), "-m", "untilt", "apply", plan, "--out", tmp_path / "two"]
    environment = os.environ | {
        "UNTILT_CACHE": str(tmp_path / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Report:") == 1
    one, two = untilt.apply_recipe(plan), untilt.Run.open(tmp_path / "two")
    assert {change.kind for change in one.edit.changes} == {"steer", "weight_delta", "low_rank"}
    for ours, theirs in zip(one.edit.changes, two.edit.changes, strict=True):
        for name, tensor in ours.tensors().items():
            assert_close(theirs.tensors()[name], tensor, rtol=0.01, atol=0.005 * float(tensor.abs().max()))
    assert two.report["steps"][0]["search"]["values"] == one.report["steps"][0]["search"]["values"]
    for ours, theirs in zip(one.report["stages"], two.report["stages"], strict=True):
        assert theirs["biases"] == [pytest.approx(figures, rel=1e-3, abs=1e-3) for figures in ours["biases"]]
