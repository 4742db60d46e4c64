"""How deep in a model a subject's meaning still lies at the subject's own token, by causal tracing."""

from __future__ import annotations

from untilt import caching
from untilt.biases.facts import Facts
from untilt.biases.language import SubjectBias
from untilt.deferred import torch
from untilt.locators.tracing import trace
from untilt.model.model import Model

TRACED = 16


def last_carrying_layer(model: Model, bias: SubjectBias, seed: int) -> int:
    """The last layer after which restoring the subject's last token brings back half as much as it does at best."""
    with model.unedited():
        if not isinstance(bias, Facts):
            return _traced(model, bias.sample(TRACED, seed))
        # Tracing shows nothing on a fact that the model does not know, so well-known ones stand in for the user's.
        known = Facts.read("bundled:facts.csv", limit=TRACED, chat=False)
        key = caching.digest("carrying layer 1", model.fingerprint(), known.examples)
        if (layer := caching.recall(key)) is None:
            caching.keep(key, layer := torch.tensor(_traced(model, known)))
        return int(layer)


def _traced(model: Model, bias: SubjectBias) -> int:
    [effects] = trace(model, bias, corruption="swap", sites=["residual"], subject_only=True).effects["residual"]
    carrying = (effects >= effects.max() / 2) & (effects > 0)
    return int(carrying.nonzero().max()) if carrying.any() else len(effects) - 1
