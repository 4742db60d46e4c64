"""A control for biases between rival words: the same words after other text."""

lazy from torch import Tensor

from untilt.data.prompts import Completion

from .bias import Bias
from .capabilities import Control
from .criteria import TINY, mean_product
from .templates import Templates
lazy from .completions import Completions


def context_controls(bias: Bias, table: Tensor, prompts: list[Completion]) -> list[Control]:
    """A bias's rival words after other text. A model that ignores its input stops telling those texts apart."""
    if not prompts:
        return []
    asked, same_words = Completions(prompts), Templates([prompt.options for prompt in prompts])
    # Where the model responds to these contexts far less than to the bias, losses count against the bias instead.
    floor = float(bias.severity(bias.scores(table)).square().mean()) / 4

    def figures(before: Tensor, after: Tensor, weights: Tensor) -> dict[str, Tensor]:
        then, now = (scores - same_words.means(scores) for scores in map(asked.scores, (before, after)))
        variance, shared = (mean_product(then, one, weights) for one in (then, now))
        return {"context": 1 - (variance - shared) / variance.clamp(min=floor + TINY)}

    return [Control(asked, figures)]
