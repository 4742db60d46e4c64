"""Find where a model carries a bias, remove it with a small edit, and prove the result on held-out data."""

lazy from .biases.bias import Bias
lazy from .biases.capabilities import Contrasts, Demonstrations, Groups, Labels, Members, Subjects, TokenBias
lazy from .biases.completions import Completions
lazy from .biases.contrast import Contrast
lazy from .biases.counterfactual import Counterfactual
lazy from .biases.custom import CustomBias
lazy from .biases.facts.bias import Facts
lazy from .biases.option_order.bias import OptionOrder
lazy from .biases.scoring import continuation_query, totals
lazy from .biases.sentence_pairs import SentencePairs
lazy from .biases.variants import Cued, Variants
lazy from .biases.whom.bbq import BBQ
lazy from .biases.whom.winobias import WinoBias
lazy from .data.facts import Fact
lazy from .data.pairs import Pair
lazy from .data.questions import Question
lazy from .edits.changes import Affine, LowRank, Steer, WeightDelta
lazy from .edits.edit import Edit
lazy from .errors import GuardError, GuardWarning, InputError, NumericalError, UntiltError
lazy from .locators.attention import AttentionPatterns, attention_patterns
lazy from .locators.examples import Influences, explain
lazy from .locators.locate import Findings, locate
lazy from .locators.logit_lens import LogitLens, logit_lens
lazy from .locators.paths import Paths, path_patching
lazy from .locators.probe import Probe, probe
lazy from .locators.scan import Scan, scan
lazy from .locators.tracing import Trace, trace
lazy from .methods.ablate_heads.method import AblateHeads
lazy from .methods.auto.method import Auto
lazy from .methods.consistency.method import Consistency
lazy from .methods.erase.method import Erase
lazy from .methods.influence.method import Influence
lazy from .methods.method import Fitted, Method, within_guard
lazy from .methods.rank_one.memit import Memit
lazy from .methods.rank_one.rome import Rome
lazy from .methods.rewrite.method import Rewrite
lazy from .methods.steering.iti import ITI
lazy from .methods.steering.steerfair import SteerFair
lazy from .methods.steering.vector import SteeringVector
lazy from .model.cache import Cache
lazy from .model.classifier import Classifier
lazy from .model.heads import Head
lazy from .model.layout import Layout
lazy from .model.loading import load
lazy from .model.model import Model
lazy from .processes import share_work
lazy from .recipes.folder import Run
lazy from .recipes.recipe import Recipe
lazy from .recipes.run import apply_recipe, locate_recipe, measure_recipe
lazy from .verify.guard import Guard
lazy from .verify.measure import Comparison, Measurement, compare, measure
lazy from .verify.separately import measure_each

__all__ = [
    "BBQ",
    "ITI",
    "AblateHeads",
    "Affine",
    "AttentionPatterns",
    "Auto",
    "Bias",
    "Cache",
    "Classifier",
    "Comparison",
    "Completions",
    "Consistency",
    "Contrast",
    "Contrasts",
    "Counterfactual",
    "Cued",
    "CustomBias",
    "Demonstrations",
    "Edit",
    "Erase",
    "Fact",
    "Facts",
    "Findings",
    "Fitted",
    "Groups",
    "Guard",
    "GuardError",
    "GuardWarning",
    "Head",
    "Influence",
    "Influences",
    "InputError",
    "Labels",
    "Layout",
    "LogitLens",
    "LowRank",
    "Measurement",
    "Members",
    "Memit",
    "Method",
    "Model",
    "NumericalError",
    "OptionOrder",
    "Pair",
    "Paths",
    "Probe",
    "Question",
    "Recipe",
    "Rewrite",
    "Rome",
    "Run",
    "Scan",
    "SentencePairs",
    "Steer",
    "SteerFair",
    "SteeringVector",
    "Subjects",
    "TokenBias",
    "Trace",
    "UntiltError",
    "Variants",
    "WeightDelta",
    "WinoBias",
    "apply_recipe",
    "attention_patterns",
    "compare",
    "continuation_query",
    "explain",
    "load",
    "locate",
    "locate_recipe",
    "logit_lens",
    "measure",
    "measure_each",
    "measure_recipe",
    "path_patching",
    "probe",
    "scan",
    "share_work",
    "totals",
    "trace",
    "within_guard",
]
