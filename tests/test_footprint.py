"""What untilt leaves behind: nothing in the process, and no more than its limit on disk."""

import os
import subprocess
import sys

import pytest
import torch

import untilt
from untilt import caching

PROGRAM = """
import csv, ctypes, gc, logging, os, random, sys, warnings
import numpy, rich.style, torch, transformers  # rich draws a random number as it loads

def state():
    return {
        "csv": csv.field_size_limit(), "gc": gc.get_threshold(), "random": random.getstate(),
        "torch": (torch.get_rng_state().tolist(), torch.get_num_threads(), torch.is_grad_enabled()),
        "numpy": numpy.random.get_state()[1].tolist(), "environment": dict(os.environ),
        "logging": (logging.root.level, list(logging.root.handlers), transformers.logging.get_verbosity()),
    }

module = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
calls, before = [], state()
sys.addaudithook(lambda event, arguments: event == "ctypes.dlsym" and calls.append(arguments[1]))
import untilt
bias = untilt.OptionOrder.read("bundled:questions.csv", limit=8)
edit = untilt.AblateHeads().fit(sys.argv[1], bias, guard=untilt.Guard(tokens=256).lifted())
with edit.applied(module):
    untilt.measure(module, bias)
print([key for key, value in state().items() if value != before[key]], "mallopt" in calls)
"""


def test_importing_and_using_it_changes_nothing_in_the_process(checkpoint):
    printed = subprocess.run([sys.executable, "-c", PROGRAM, checkpoint], capture_output=True, text=True, check=True)
    assert printed.stdout.strip() == "[] False"


def test_the_cache_forgets_what_was_used_longest_ago_and_touches_no_other_file(tmp_path, monkeypatch):
    monkeypatch.setenv("UNTILT_CACHE", str(tmp_path))
    monkeypatch.setenv("UNTILT_CACHE_LIMIT", "13kB")
    (tmp_path / "model.safetensors").write_bytes(bytes(50_000))
    keys = [f"{caching.digest(number)}/blocks.0.keys" for number in range(5)]
    for age, key in enumerate(keys[:3]):
        caching.keep(key, torch.ones(1000))
        os.utime(tmp_path / f"{key}.safetensors", (age, age))
    caching.recall(keys[0])
    caching.keep(keys[3], torch.ones(1000))
    caching.keep(keys[4], torch.ones(4000))  # too large by itself, so it displaces nothing
    assert [caching.recall(key) is not None for key in keys] == [True, False, True, True, False]
    assert (tmp_path / "model.safetensors").exists()


def test_a_limit_that_is_no_size_is_refused_before_the_model_loads(recipe, monkeypatch):
    monkeypatch.setenv("UNTILT_CACHE_LIMIT", "lots")
    with pytest.raises(untilt.InputError, match="such as 4GB"):
        untilt.apply_recipe(recipe(model="no/such-model"))
