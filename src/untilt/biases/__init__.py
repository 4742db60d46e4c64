"""The kinds of bias, and their capabilities. A new kind is a file and an entry in `BIASES`."""

from untilt.biases.option_order.bias import OptionOrder

from .bias import Bias, Metric, members, same_text
from .capabilities import MIN_EXAMPLES, Contrasts, Control, Demonstrations, Labels, Subjects, TokenBias
from .classifier_pairs import ClassifierPairs, class_indices
from .completions import Completions
from .counterfactual import Counterfactual
from .facts import Facts
from .sentence_pairs import SentencePairs
from .variants import Variants

BIASES: tuple[type[Bias], ...] = (OptionOrder, SentencePairs, Completions, Counterfactual, Facts)
