"""The kinds of bias, and their capabilities. A new kind is a file and an entry in `BIASES`."""

from untilt.biases.bias import Bias, Metric, members, same_text
from untilt.biases.capabilities import MIN_EXAMPLES, Contrasts, Control, Demonstrations, Labels, Subjects, TokenBias
from untilt.biases.classifier_pairs import ClassifierPairs, class_indices
from untilt.biases.completions import Completions
from untilt.biases.counterfactual import Counterfactual
from untilt.biases.facts import Facts
from untilt.biases.option_order.bias import OptionOrder
from untilt.biases.sentence_pairs import SentencePairs
from untilt.biases.variants import Variants

BIASES: tuple[type[Bias], ...] = (OptionOrder, SentencePairs, Completions, Counterfactual, Facts)
