"""Times a job through `edit`, from the start of the process to the written report."""

import json
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
from timing import correlation, largest_difference, timed

import untilt
from untilt.biases.option_order.orders import cyclic_orders

# A command always reads some general text. This is the least, and it is not asked of the peer.
LEAST_GUARD = {"max_perplexity_increase": None, "tokens": 64, "keep_task": False}
SCRATCH = tempfile.TemporaryDirectory()


def saved(rows):
    """The path of a file with these examples."""
    file = Path(tempfile.mkdtemp(dir=SCRATCH.name), "examples.json")
    file.write_text(json.dumps(rows, default=str), encoding="utf-8")
    return str(file)


def four_way_questions(data, count):
    """From ARC-Challenge, with four options that are all free to move."""
    questions = untilt.OptionOrder.read(data / "arc_challenge/ARC-Challenge-Dev.jsonl").examples
    free = [one for one in questions if len(one.options) == len(cyclic_orders(one)) == 4]
    return saved([{"question": one.text, "options": one.options, "answer": "ABCD"[one.answer]} for one in free[:count]])


def applying(model, bias, method):
    """`edit apply`, tested on two other questions."""
    test = {"test": {"path": "bundled:questions.csv", "limit": 2}} if bias["kind"] == "option_order" else {}
    return "apply", {"model": model, "bias": bias | test, "edits": [method.model_dump(mode="json")]}


def run_command(verb, recipe, expected):
    """The seconds, and how the run was found to agree with the answer from Python."""
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    recipe = recipe | {"model": {"name": recipe["model"], "dtype": "float32"}, "guard": LEAST_GUARD}
    (folder / "recipe.yaml").write_text(json.dumps(recipe, default=str), encoding="utf-8")
    seconds = _process("-m", "untilt", verb, folder / "recipe.yaml", "--out", folder / "run")
    run = untilt.Run.open(folder / "run")
    if verb == "apply" and "search" in expected.steps[0]:
        searches = (torch.tensor(edit.steps[0]["search"]["values"]) for edit in (run.edit, expected))
        return seconds, largest_difference(*searches, 1e-3)
    if verb == "apply":
        return seconds, correlation(_numbers(run.edit), _numbers(expected), 0.999)
    if verb == "measure":
        reported = [run.report["before"][key] for key in expected]
        return seconds, largest_difference(torch.tensor(reported), torch.tensor([*expected.values()]), 1e-3)
    assert [(one["layer"], one["head"]) for one in run.report["heads"][:10]] == expected.top_heads(10)
    return seconds, "the same top 10"


@cache
def peer_start(library, model):
    """The seconds that a script of the peer's needs before its work begins."""
    named = f"getattr(transformers, transformers.AutoConfig.from_pretrained({model!r}).architectures[0])"
    loading = (
        f"{named}.from_pretrained({model!r}, dtype='float32'); transformers.AutoProcessor.from_pretrained({model!r})"
    )
    if library == "TransformerLens":
        loading = f"from transformer_lens.model_bridge import TransformerBridge as B; B.boot_transformers({model!r})"
    return _process("-c", f"import transformers{', nnsight' * (library == 'nnsight')}; {loading}")


def _process(*arguments):
    finished, seconds = timed(lambda: subprocess.run([sys.executable, *arguments], capture_output=True, text=True))
    assert finished.returncode == 0, finished.stderr
    return seconds


def _numbers(edit):
    return torch.cat([tensor.flatten().float() for change in edit.changes for tensor in change.tensors().values()])
