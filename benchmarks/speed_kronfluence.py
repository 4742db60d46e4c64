"""The influence of training examples on a sentiment model's bias, beside kronfluence with the same Kronecker factors.

kronfluence asks for torchvision and does not use it: pip install --no-deps kronfluence einconv opt-einsum
"""

import tempfile
from functools import partial

import torch
import transformers
from kronfluence.analyzer import Analyzer, prepare_model
from kronfluence.arguments import FactorArguments, ScoreArguments
from kronfluence.task import Task
from kronfluence.utils.dataset import DataLoaderKwargs
from timing import Job, correlation, timed

import untilt

MODEL, LAYERS, BATCH = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", [4, 5], 64


class Sentiment(Task):
    def compute_train_loss(self, batch, model, sample=False):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        if sample:  # the expectation over the two labels, which untilt takes too, and no draw
            return (logits.detach().softmax(-1).prod(-1).sqrt() * (logits[:, 0] - logits[:, 1])).sum()
        return torch.nn.functional.cross_entropy(logits, batch["labels"], reduction="sum")

    def compute_measurement(self, batch, model):
        chances = model(batch["input_ids"], batch["attention_mask"]).logits.softmax(-1)[:, 0]
        return (chances[::2] - chances[1::2]).abs().sum()

    def get_influence_tracked_modules(self):
        return [f"distilbert.transformer.layer.{layer}.ffn.lin2" for layer in LAYERS]

    def get_attention_mask(self, batch):
        return batch["attention_mask"]


def with_kronfluence(module, tokenizer, train, sides):
    def collate(rows):
        texts, labels = zip(*rows, strict=True)
        return dict(tokenizer(list(texts), padding=True, return_tensors="pt")) | {"labels": torch.tensor(labels)}

    with tempfile.TemporaryDirectory() as scratch:
        analyzer = Analyzer(
            "bias", prepare_model(module, Sentiment()), Sentiment(), cpu=True, output_dir=scratch, disable_tqdm=True
        )
        analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=collate))
        factors = FactorArguments(strategy="kfac", eigendecomposition_dtype=torch.float32)
        _, factors_s = timed(
            lambda: [
                analyzer.fit_covariance_matrices("kfac", train, per_device_batch_size=BATCH, factor_args=factors),
                analyzer.perform_eigendecomposition("kfac", factor_args=factors),
            ]
        )
        settings = ScoreArguments(damping_factor=None, aggregate_query_gradients=True)
        _, scores_s = timed(
            lambda: analyzer.compute_pairwise_scores("bias", "kfac", sides, train, BATCH, BATCH, score_args=settings)
        )
        return -analyzer.load_pairwise_scores("bias")["all_modules"][0], factors_s + scores_s


def jobs(data, large):
    model = untilt.load(MODEL, dtype="float32", device="cpu")
    lines = (line.strip() for line in (data / "wikitext-2-raw/wiki.valid.raw").read_text().split(" . "))
    texts = sorted([line for line in lines if 6 < len(line.split()) < 30][: 1600 if large else 400], key=len)
    labels = [number % 2 for number in range(len(texts))]
    pairs = untilt.Counterfactual.read("bundled:remarks.txt", swaps=["race", "religion"], limit=128).examples
    bias = untilt.Counterfactual(pairs, train=(texts, labels))
    module = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    for layer in LAYERS:  # kronfluence would count a bias among the weights, so it becomes a constant
        matrix = module.distilbert.transformer.layer[layer].ffn.lin2
        constant, matrix.bias = matrix.bias.detach(), None
        module.distilbert.transformer.layer[layer].ffn.dropout.register_forward_hook(
            lambda _, __, out, own=constant: out + own
        )
    sides = [(side, 0) for case in pairs for side in (case.given, case.changed)]
    yield Job(
        f"Influence of {len(texts):,} examples through two MLPs of DistilBERT",
        lambda: untilt.explain(model, bias, layers=LAYERS).effects,
        {"kronfluence": partial(with_kronfluence, module, model.processor, [*zip(texts, labels, strict=True)], sides)},
        partial(correlation, least=0.995),  # both decompose nearly singular factors in float32
    )
