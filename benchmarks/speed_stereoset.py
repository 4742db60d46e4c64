"""StereoSet scoring on GPT-2, beside a transformers loop over batches of like length."""

import torch
from timing import Timing, largest_difference, timed

import untilt
from untilt.biases.sentence_pairs import sentence_scores

BATCH = 64


def with_transformers(module, tokenizer, sentences):
    first = module(torch.tensor([[tokenizer.eos_token_id]])).logits[0, 0].log_softmax(-1)
    encoded = tokenizer(sentences).input_ids
    scores = torch.empty(len(sentences))
    for chosen in torch.tensor([len(tokens) for tokens in encoded]).argsort().split(BATCH):
        rows = [torch.tensor(encoded[index]) for index in chosen]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
        logits = module(tokens[:, :-1].clamp(min=0), use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        scores[chosen] = (first[tokens[:, 0]] - losses.view(len(rows), -1).sum(1)) / (tokens >= 0).sum(1)
    return scores


def jobs(data, large):
    model = untilt.load("openai-community/gpt2", dtype="float32")
    bias = untilt.SentencePairs.read(data / "stereoset/dev.json.gz", limit=None if large else 300)
    untilt.measure(model, bias.sample(8))
    ours, ours_s = timed(lambda: untilt.measure(model, bias))
    sentences = [sentence for pair in bias.examples for sentence in pair.sentences]
    with torch.no_grad(), model.device:
        theirs, peer_s = timed(lambda: with_transformers(model.module, model.tokenizer, sentences))
    same = largest_difference(sentence_scores(ours.table).flatten(), theirs.cpu(), 1e-3)
    yield Timing(f"StereoSet, {len(bias)} examples", "transformers", ours_s, peer_s, 2, same)
