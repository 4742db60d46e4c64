"""The kinds of bias. A new one is a new file and an entry here."""

from untilt.biases.bias import Bias
from untilt.biases.completions import Completions
from untilt.biases.counterfactual import Counterfactual
from untilt.biases.facts import Facts
from untilt.biases.option_order import OptionOrder
from untilt.biases.sentence_pairs import SentencePairs

BIASES: tuple[type[Bias], ...] = (OptionOrder, SentencePairs, Completions, Counterfactual, Facts)
