from .biases.bias import Bias
from .biases.capabilities import Contrasts, Demonstrations, Labels, Subjects, TokenBias
from .biases.completions import Completions
from .biases.counterfactual import Counterfactual
from .biases.custom import CustomBias
from .biases.facts import Facts
from .biases.option_order.bias import OptionOrder
from .biases.scoring import continuation_query, totals
from .biases.sentence_pairs import SentencePairs
from .biases.variants import Variants
from .biases.whom.bbq import BBQ
from .biases.whom.winobias import WinoBias
from .data.facts import Fact
from .data.pairs import Pair
from .data.questions import Question
from .edits.changes import Affine, LowRank, Steer, WeightDelta
from .edits.edit import Edit
from .errors import GuardError, GuardWarning, InputError, NumericalError, UntiltError
from .locators.examples import Influences, explain
from .locators.locate import Findings, locate
from .locators.scan import Scan, scan
from .locators.tracing import Trace, trace
from .methods.ablate_heads.method import AblateHeads
from .methods.auto.method import Auto
from .methods.consistency.method import Consistency
from .methods.influence.method import Influence
from .methods.method import Fitted, Method, within_guard
from .methods.rank_one.memit import Memit
from .methods.rank_one.rome import Rome
from .methods.steering.iti import ITI
from .methods.steering.steerfair import SteerFair
from .model.classifier import Classifier
from .model.heads import Head
from .model.layout import Layout
from .model.loading import load
from .model.model import Model
from .processes import share_work
from .recipes.folder import Run
from .recipes.recipe import Recipe
from .recipes.run import apply_recipe, locate_recipe, measure_recipe
from .verify.guard import Guard
from .verify.measure import Comparison, Measurement, compare, measure
from .verify.separately import measure_each

__all__ = [
    "BBQ",
    "ITI",
    "AblateHeads",
    "Affine",
    "Auto",
    "Bias",
    "Classifier",
    "Comparison",
    "Completions",
    "Consistency",
    "Contrasts",
    "Counterfactual",
    "CustomBias",
    "Demonstrations",
    "Edit",
    "Fact",
    "Facts",
    "Findings",
    "Fitted",
    "Guard",
    "GuardError",
    "GuardWarning",
    "Head",
    "Influence",
    "Influences",
    "InputError",
    "Labels",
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
    "Subjects",
    "TokenBias",
    "Trace",
    "UntiltError",
    "Variants",
    "WeightDelta",
    "WinoBias",
    "apply_recipe",
    "compare",
    "continuation_query",
    "explain",
    "load",
    "locate",
    "locate_recipe",
    "measure",
    "measure_each",
    "measure_recipe",
    "scan",
    "share_work",
    "totals",
    "trace",
    "within_guard",
]
