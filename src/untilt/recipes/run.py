"""Carries out a recipe: everything that can be refused is refused first, and only then do the weights load."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from untilt import caching, processes
from untilt.biases import Bias
from untilt.locators.locate import locate
from untilt.methods.auto.candidates import recommendation
from untilt.model import Model
from untilt.verify.measure import measure

from .applying import Plan
from .folder import Run, check_run_folder
from .recipe import Recipe
from .resume import Finished

RecipeLike = Recipe | dict[str, Any] | str | os.PathLike[str]
Folder = str | os.PathLike[str] | None


def measure_recipe(
    recipe: RecipeLike, out: Folder = None, *, force: bool = False, trust_remote_code: bool = False
) -> Run:
    """`edit measure`: scores the unedited model on the recipe's test examples."""
    plan, started = _begin(recipe, out, force)
    test = plan.bias.read_test(plan.seed)
    model = _load(plan, test.ready, trust_remote_code)
    report = measure(model, test, guard=plan.guard).to_json()
    return _finish(Run(plan, report | _circumstances(model, started)), out, force)


def apply_recipe(
    recipe: RecipeLike, out: Folder = None, *, force: bool = False, trust_remote_code: bool = False
) -> Run:
    """`edit apply`: fits the recipe's edits and compares the model before and after on its test examples.

    Args:
        recipe: A `Recipe`, a dictionary shaped like one, or the path of a YAML file.
        out: The run folder to write, if any.
        force: Whether an earlier run in `out` may be replaced.
    """
    plan, started = _begin(recipe, out, force)
    work = Plan.of(plan)
    model = _load(plan, work.check, trust_remote_code)
    finished = Finished(model, plan.guard, plan.seed)
    edit, report = work.carry_out(model, finished)
    run = _finish(Run(plan, report | _circumstances(model, started), edit), out, force)
    finished.forget()
    return run


def locate_recipe(
    recipe: RecipeLike, out: Folder = None, *, force: bool = False, trust_remote_code: bool = False
) -> Run:
    """`edit locate`: finds what carries the bias in the recipe's fit examples. The run's recipe is the one to apply."""
    plan, started = _begin(recipe, out, force)
    examples = plan.bias.read_fit(plan.seed)
    model = _load(plan, lambda spec: plan.locate.check(examples.ready(spec)), trust_remote_code)
    report = locate(model, examples, guard=plan.guard, seed=plan.seed, **dict(plan.locate)).to_json()
    suggested, report["suggestion"] = _suggest(plan, examples)
    return _finish(Run(suggested, report | _circumstances(model, started)), out, force)


def _suggest(recipe: Recipe, examples: Bias) -> tuple[Recipe, str]:
    bias = recipe.bias if recipe.bias.fit else recipe.bias.model_copy(update={"fit": recipe.bias.test, "test": None})
    chosen = recommendation(type(examples)).after_locating
    method = chosen(**recipe.locate.model_dump(include={"replacement"} & chosen.model_fields.keys()))
    reason = f"Try the method {method.method}. {chosen.__doc__}"
    if recipe.bias.fit is None and examples.has_split:
        reason += " It will split the examples that were looked at here, so give it a `test` set to be strict."
    return Recipe.parse({**dict(recipe), "bias": bias, "edits": [method]}), reason


def _begin(recipe: RecipeLike, out: Folder, force: bool) -> tuple[Recipe, float]:
    plan = Recipe.read(recipe) if isinstance(recipe, str | os.PathLike) else Recipe.parse(recipe).anchored(Path())
    if out is not None:
        check_run_folder(Path(out), force)
    plan.guard.check()
    caching.limit()
    return plan, time.monotonic()


def _load(recipe: Recipe, check: Callable[[Any], object], trust_remote_code: bool) -> Model:
    check(spec := recipe.model.spec(trust_remote_code))
    return recipe.model.load(trust_remote_code, spec)


def _circumstances(model: Model, started: float) -> dict[str, Any]:
    described = {
        "name": model.name,
        "architecture": model.class_name,
        "dtype": str(model.dtype).removeprefix("torch."),
        "device": str(model.device),
    }
    return {"model": described, "seconds": round(time.monotonic() - started, 1)}


def _finish(run: Run, out: Folder, force: bool) -> Run:
    processes.from_each(None)  # no process may find the folder written before it has checked that it is free
    if out is not None and processes.rank() == 0:
        run.save(out, force=force)
    processes.from_each(None)  # if one exited with a failed guard meanwhile, the launcher would kill the writer
    return run
