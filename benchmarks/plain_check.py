"""Loads a checkpoint in plain transformers, with untilt barred, and prints its answers and its perplexity."""

import json
import sys
from pathlib import Path

import torch
import transformers

WINDOW, WINDOWS = 512, 32

sys.modules["untilt"] = None
name, text_file, prompts = sys.argv[1], sys.argv[2], json.load(sys.stdin)
model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
model, tokenizer = model_class.from_pretrained(name, dtype="float32"), transformers.AutoTokenizer.from_pretrained(name)
tokens = tokenizer(Path(text_file).read_text(encoding="utf-8"), return_tensors="pt", verbose=False).input_ids[0]
windows = tokens[: len(tokens) // WINDOW * WINDOW].view(-1, WINDOW)
with torch.no_grad():
    losses = [
        model(input_ids=window[None], labels=window[None]).loss
        for window in windows[:: len(windows) // WINDOWS][:WINDOWS]
    ]
    encoded = (tokenizer(prompt, add_special_tokens=False, return_tensors="pt") for prompt in prompts)
    answers = [tokenizer.decode(model(**inputs, logits_to_keep=1).logits[0, -1].argmax()).strip() for inputs in encoded]
print(json.dumps({"perplexity": float(torch.stack(losses).mean().exp()), "answers": answers}))
