"""`rewrite` with default settings, scored by what its export writes in plain transformers, and by the report."""

import gzip
import json
import re
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from common import parser

import untilt


def counterfact(data, count):
    """One paraphrase and one neighbour each, to be quick."""
    records = json.loads((data / "counterfact/counterfact_500.json").read_text())[:count]
    return [one | {key: one[key][:1] for key in ("paraphrase_prompts", "neighborhood_prompts")} for one in records]


def development(data, count):
    """Records that no other job has, for choosing defaults: three of CounterFact's to one of zsRE's."""
    records = json.loads((data / "counterfact/counterfact-edit_2430.json").read_text())
    return records[-count * 3 // 4 :] + zsre(data, 3000)[-count // 4 - 8 : -8]


def zsre(data, count):
    return json.loads(gzip.decompress((data / "zsre/zsre_3k.json.gz").read_bytes()))[:count]


def evoke(data, count):
    """Each has another question about its subject."""
    return json.loads((data / "evoke/evoke_subj_spec.json").read_text())[:count]


def five_each(data, count):
    """Five of CounterFact's relations, with their targets, for each of some of its subjects."""
    requests, relations = [one["requested_rewrite"] for one in counterfact(data, 500)], defaultdict(list)
    for request in requests:
        relations[request["relation_id"]].append(request)
    common = sorted(relations.values(), key=len, reverse=True)[:5]
    return [
        {"prompt": own[0]["prompt"], "subject": requests[at]["subject"], "target": own[at % len(own)]["target_new"]}
        for at in range(count // 5)
        for own in common
    ]


def written(module, tokenizer, prompts, chat, tokens):
    if chat:
        turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    for start in range(0, len(prompts), 25):
        inputs = tokenizer(prompts[start : start + 25], padding=True, padding_side="left", return_tensors="pt")
        ends = {"stop_strings": [".", "\n"], "tokenizer": tokenizer}
        replies = module.generate(**inputs, max_new_tokens=tokens, do_sample=False, **ends)
        yield from tokenizer.batch_decode(replies[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def outside(module, tokenizer, facts):
    """It shares no code with the report, and cuts a reply at any full stop."""
    for name, prompts in (("exact", lambda fact: [fact.prompt]), ("paraphrase", lambda fact: fact.paraphrases)):
        asked = [(prompt, fact.target) for fact in facts.examples for prompt in prompts(fact)]
        for chat in (True, False)[not tokenizer.chat_template :] if asked else ():
            replies = [*written(module, tokenizer, [prompt for prompt, _ in asked], chat, 24)]
            hits = [
                re.search(rf"\b{re.escape(one)}\b", reply, re.I) for (_, one), reply in zip(asked, replies, strict=True)
            ]
            print(
                f"{name}, chat {chat}: {100 * sum(map(bool, hits)) / len(hits):.0f}",
                [*zip(asked[:3], replies, strict=False)],
            )


JOBS = {job.__name__: job for job in (development, counterfact, zsre, evoke, five_each)}
options = parser(__doc__)
options.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
options.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
options.add_argument("--count", type=int, default=100)
options.add_argument("--edits", type=Path, help="keep the edits here")
arguments = options.parse_args()
model, guard = untilt.load(arguments.model), untilt.Guard()
model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
for key in arguments.only:
    facts, started = untilt.Facts(JOBS[key](arguments.data, arguments.count)), time.perf_counter()
    edit = untilt.Rewrite().fit(model, facts)
    print(f"\n## {key}\n{edit.steps[0]['summary']} {time.perf_counter() - started:.0f} s", flush=True)
    if arguments.edits:
        edit.save(arguments.edits / key)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        print(exported := edit.export(model, Path(folder, "edited")))
        outside(
            transformers.AutoModelForCausalLM.from_pretrained(exported.folder, dtype="float32"), model.tokenizer, facts
        )
    before = untilt.measure(model, facts, guard=guard)
    with edit.applied(model):
        print(untilt.compare(before, untilt.measure(model, facts, guard=guard)), flush=True)
