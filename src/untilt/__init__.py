"""Find where a model carries a bias, remove it with a small edit, and prove the result on held-out data."""

from untilt.biases.bias import Bias
from untilt.biases.completions import Completions
from untilt.biases.counterfactual import Counterfactual
from untilt.biases.custom import CustomBias
from untilt.biases.facts import Facts
from untilt.biases.option_order import OptionOrder
from untilt.biases.sentence_pairs import SentencePairs
from untilt.data.facts import Fact
from untilt.data.pairs import Pair
from untilt.data.questions import Question
from untilt.edits.changes import Affine, LowRank, Steer, WeightDelta
from untilt.edits.edit import Edit
from untilt.errors import GuardError, InputError, NumericalError, UntiltError
from untilt.locators.examples import Influences, explain
from untilt.locators.locate import Findings, locate
from untilt.locators.scan import Scan, scan
from untilt.locators.tracing import Trace, trace
from untilt.methods.ablate_heads import AblateHeads
from untilt.methods.auto import Auto
from untilt.methods.consistency import Consistency
from untilt.methods.influence import Influence
from untilt.methods.iti import ITI
from untilt.methods.memit import Memit
from untilt.methods.method import Fitted, Method, within_guard
from untilt.methods.rome import Rome
from untilt.methods.steerfair import SteerFair
from untilt.model.classifier import Classifier
from untilt.model.heads import Head
from untilt.model.layout import Layout
from untilt.model.loading import load
from untilt.model.model import Model
from untilt.processes import share_work
from untilt.recipes.folder import Run
from untilt.recipes.recipe import Recipe
from untilt.recipes.run import apply_recipe, locate_recipe, measure_recipe
from untilt.verify.guard import Guard
from untilt.verify.measure import Comparison, Measurement, compare, measure
from untilt.verify.separately import measure_each

__all__ = [
    "ITI",
    "AblateHeads",
    "Affine",
    "Auto",
    "Bias",
    "Classifier",
    "Comparison",
    "Completions",
    "Consistency",
    "Counterfactual",
    "CustomBias",
    "Edit",
    "Fact",
    "Facts",
    "Findings",
    "Fitted",
    "Guard",
    "GuardError",
    "Head",
    "Influence",
    "Influences",
    "InputError",
    "Layout",
    "LowRank",
    "Measurement",
    "Memit",
    "Method",
    "Model",
    "NumericalError",
    "OptionOrder",
    "Pair",
    "Question",
    "Recipe",
    "Rome",
    "Run",
    "Scan",
    "SentencePairs",
    "Steer",
    "SteerFair",
    "Trace",
    "UntiltError",
    "WeightDelta",
    "apply_recipe",
    "compare",
    "explain",
    "load",
    "locate",
    "locate_recipe",
    "measure",
    "measure_each",
    "measure_recipe",
    "scan",
    "share_work",
    "trace",
    "within_guard",
]
