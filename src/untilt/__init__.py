"""Find where a model carries a bias, remove it with a small edit, and prove the result on held-out data."""

from untilt.biases.bias import Bias
from untilt.biases.option_order import OptionOrder
from untilt.data.questions import Question
from untilt.edits.edit import Edit
from untilt.errors import GuardError, InputError, NumericalError, UntiltError
from untilt.methods.consistency import Consistency
from untilt.methods.iti import ITI
from untilt.methods.method import Method
from untilt.methods.steerfair import SteerFair
from untilt.model.loading import load
from untilt.model.model import Model
from untilt.recipes.folder import Run
from untilt.recipes.recipe import Recipe
from untilt.recipes.run import apply_recipe, measure_recipe
from untilt.verify.guard import Guard
from untilt.verify.measure import Comparison, Measurement, compare, measure

__all__ = [
    "ITI",
    "Bias",
    "Comparison",
    "Consistency",
    "Edit",
    "Guard",
    "GuardError",
    "InputError",
    "Measurement",
    "Method",
    "Model",
    "NumericalError",
    "OptionOrder",
    "Question",
    "Recipe",
    "Run",
    "SteerFair",
    "UntiltError",
    "apply_recipe",
    "compare",
    "load",
    "measure",
    "measure_recipe",
]
