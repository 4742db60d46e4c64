"""Exports an edit of GPT-2, and has lm-evaluation-harness (pip install lm-eval) run it on a local task."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import untilt

TASK = """task: new_facts
dataset_path: json
dataset_kwargs: {{data_files: {{test: {file}}}}}
test_split: test
output_type: multiple_choice
doc_to_text: prompt
doc_to_choice: choices
doc_to_target: 0
metric_list: [{{metric: acc}}]
"""
# The harness's own command, in a process that cannot import untilt.
HARNESS = "import sys; sys.modules['untilt'] = None; from lm_eval.__main__ import cli_evaluate; cli_evaluate()"

model, facts = untilt.load("openai-community/gpt2"), untilt.Facts.read("bundled:facts.csv", limit=12)
edit = untilt.Memit().fit(model, facts)
with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    rows = [{"prompt": fact.prompt, "choices": [fact.target, fact.old_target]} for fact in facts.examples]
    (folder / "facts.json").write_text(json.dumps(rows))
    (folder / "new_facts.yaml").write_text(TASK.format(file=folder / "facts.json"))
    for format, loading in (("hf", "pretrained={}"), ("peft", f"pretrained={model.name},peft={{}}")):
        exported = edit.export(model, folder / format, format=format)
        print(f"{format}: logits within {exported.rounding:.1e}", flush=True)
        options = ["--model_args", loading.format(exported.folder), "--include_path", scratch, "--device", "cpu"]
        subprocess.run([sys.executable, "-c", HARNESS, "--model", "hf", "--tasks", "new_facts", *options], check=True)
print(f"Unedited, the new target wins for {untilt.measure(model, facts)['efficacy']:.0f}% of the facts.")
