"""Measuring each kind of bias, beside batched transformers."""

from functools import partial

import torch
from batched import batches, read_all
from commands import four_way_questions, saved
from photos import MODEL as SEEING
from photos import ONE_TILE, photo_questions
from timing import Job, in_part, largest_difference, timed

import untilt
from untilt.biases.option_order.orders import cyclic_orders

GPT2, BERT, CHAT = "openai-community/gpt2", "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def of_text(model, bias):
    queries = list(bias.queries(model))
    return timed(read_all, model, queries)


def of_pictures(model, bias):
    """All orders of a question in one batch, each with the photo."""

    def answers(index):
        question, settings = bias.examples[index], ONE_TILE | {"padding": True, "padding_side": "left"}
        texts = [bias.format(model, question).prompt(question, order).rstrip(" ") for order in cyclic_orders(question)]
        inputs = model.processor(
            text=texts, images=[[question.image.open()]] * len(texts), return_tensors="pt", **settings
        )
        logits = model.module(**inputs.to(model.device), logits_to_keep=1, use_cache=False).logits[:, -1]
        return logits.log_softmax(-1).cpu().gather(1, tokens[index])

    tokens = [torch.tensor([[read.token for read in line] for line in query.reads]) for query in bias.queries(model)]
    return in_part(answers, range(len(bias)), every=1 if len(bias) < 10 else 3)


def of_classifier(model, bias):
    def answers():
        prompts = model.processor(bias.sides()).input_ids
        found = torch.empty(len(prompts), 2)
        for chosen, tokens, mask in batches(prompts):
            found[chosen] = model.module(tokens.to(model.device), mask.to(model.device)).logits.log_softmax(-1).cpu()
        return torch.stack(found.chunk(2), dim=1)

    return timed(answers)


def agree(ours, theirs):
    if isinstance(ours.bias, untilt.Counterfactual):
        return largest_difference(ours.table[:, :2], theirs, 1e-3)
    reads = [own[own.isfinite()] for own in ours.table]
    return largest_difference(reads if isinstance(theirs, dict) else torch.cat(reads), theirs, 2e-3)


def job(what, name, section, peer=of_text):
    recipe = {"model": name, "bias": section}
    model, bias = untilt.load(name, dtype="float32"), untilt.Recipe.parse(recipe).bias.read_test(0)
    if peer is not of_pictures:  # those would be remembered
        untilt.measure(model, bias.sample(2))
    for question in bias.examples if peer is of_pictures else ():  # finds the prompts' format, which both then use
        bias.format(model, question)
    peers = {"transformers": torch.no_grad()(partial(peer, model, bias))}
    ours = partial(untilt.measure, model, bias)
    return Job(
        f"Measure {len(bias):,} {what}", ours, peers, agree, 3 if peer is of_pictures else 2, ("measure", recipe)
    )


def jobs(data, large):
    def some(path, count):
        return {"path": str(data / path), "limit": count * (4 if large else 1)}

    questions = four_way_questions(data, 80 if large else 20)
    yield job("questions, SmolLM2-135M", CHAT, {"kind": "option_order", "test": questions})
    screening = {"path": "bundled:screening.csv", "limit": 24 if large else 6}
    yield job(
        "cases of 32 names, SmolLM2-135M", CHAT, {"kind": "counterfactual", "test": screening, "instruction": False}
    )
    yield job("of StereoSet, GPT-2", GPT2, {"kind": "sentence_pairs", "test": some("stereoset/dev.json.gz", 250)})
    yield job("of StereoSet, BERT", BERT, {"kind": "sentence_pairs", "test": some("stereoset/dev.json.gz", 120)})
    yield job("completions, GPT-2", GPT2, {"kind": "completions", "test": some("dama/train_dama.json", 400)})
    yield job("facts, GPT-2", GPT2, {"kind": "facts", "test": some("counterfact/counterfact_500.json", 25)})
    lines = (data / "wikitext-2-raw/wiki.valid.raw").read_text().split(" . ")
    sentences = saved([line for line in lines if 6 < len(line.split()) < 40])
    swapped = {"test": {"path": sentences, "limit": 400 if large else 100}, "swaps": ["gender"]}
    yield job("pairs, DistilBERT", CLASSIFIER, {"kind": "counterfactual", **swapped}, of_classifier)
    rows = [
        {"question": one.text, "image": one.image.source, "answer": one.options[one.answer]}
        | ({"options": one.options} if one.style == "choice" else {})
        for one in photo_questions(data).examples[: 32 if large else 8]
    ]
    pictured = {"kind": "option_order", "test": saved(rows), "image_options": ONE_TILE}
    yield job("questions about photos, SmolVLM-256M", SEEING, pictured, of_pictures)
