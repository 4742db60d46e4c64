"""The kinds of bias, and their capabilities. A new kind is a file and an entry in `BIASES`."""

from untilt.biases.option_order.bias import OptionOrder

from .bias import Bias, Guess, Metric, members, same_text
from .capabilities import (
    MIN_EXAMPLES,
    Answers,
    Contrasts,
    Control,
    Demonstrations,
    Groups,
    Labels,
    Members,
    Subjects,
    TokenBias,
)
from .classifier_pairs import ClassifierBias, ClassifierCases, ClassifierPairs, class_indices
from .completions import Completions
from .contrast import Contrast
from .counterfactual import Counterfactual
from .decisions.replies import Decisions
from .decisions.scores import ScoredCases
from .facts.bias import Facts
from .sentence_pairs import SentencePairs
from .variants import Cued, Variants
from .whom.bbq import BBQ
from .whom.winobias import WinoBias

# Classes with one `options_class` are one kind in a recipe. The first of them reads its rows, and chooses.
BIASES: tuple[type[Bias], ...] = (
    OptionOrder,
    SentencePairs,
    Completions,
    Counterfactual,
    Decisions,
    ScoredCases,
    BBQ,
    WinoBias,
    Contrast,
    Facts,
)
