"""The kinds of bias. A new one is a new file and an entry here."""

from untilt.biases.bias import Bias
from untilt.biases.option_order import OptionOrder

BIASES: tuple[type[Bias], ...] = (OptionOrder,)
