"""How deep in a model a subject's meaning still lies at the subject's own token, by causal tracing."""

lazy import torch

from untilt import caching
from untilt.biases import Subjects
from untilt.model import Model

from .tracing import trace

# Only one layer is read off the mean trace.
TRACED = 16


def last_carrying_layer(model: Model, bias: Subjects, seed: int) -> int:
    """The last layer after which restoring the subject's last token brings back half as much as it does at best."""
    with model.unedited():
        if (known := bias.known_examples()) is None:
            return _traced(model, bias.sample(TRACED, seed))
        known = known.sample(TRACED)
        key = caching.digest("carrying layer 1", model.fingerprint(), known.examples)
        if (layer := caching.recall(key)) is None:
            caching.keep(key, layer := torch.tensor(_traced(model, known)))
        return int(layer)


def _traced(model: Model, bias: Subjects) -> int:
    [effects] = trace(model, bias, corruption="swap", sites=["residual"], subject_only=True).effects["residual"]
    carrying = (effects >= effects.max() / 2) & (effects > 0)
    return int(carrying.nonzero().max()) if carrying.any() else len(effects) - 1
