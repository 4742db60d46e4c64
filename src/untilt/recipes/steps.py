"""The `edits` of a recipe: methods, each with a bias of its own if it wants one."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import reduce
from operator import or_
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, create_model

from untilt.methods import METHODS
from untilt.methods.method import Method
from untilt.methods.saved import Saved
from untilt.settings import Settings, tag

from .examples import BiasSection, kinds


def _one_of(classes: Iterable[type[Settings]], key: str) -> Any:
    return Annotated[reduce(or_, classes), Field(discriminator=key)]


def _derived(name: str, *bases: type[Settings], **fields: Any) -> type[Settings]:
    # It has no source to take docstrings from, and pydantic's search for one is slow.
    options = {"use_attribute_docstrings": False}
    return create_model(name, __base__=bases, __doc__=bases[-1].__doc__, __cls_kwargs__=options, **fields)


def _longhand(given: Any) -> Any:
    if isinstance(given, Method):
        if any(isinstance(one, Method) for one in getattr(given, "methods", None) or ()):
            raise ValueError("in a recipe, auto's `methods` are names, since a run folder could not keep the objects.")
        return given.model_dump(exclude_unset=True) | {"method": given.method}
    return {"method": os.fspath(given)} if isinstance(given, str | os.PathLike) else given


if TYPE_CHECKING:
    AnyBias = BiasSection

    class Step(Method):
        bias: BiasSection | None

else:
    _sections = [_derived(bias.__name__, BiasSection, bias.options_class) for bias in kinds()]
    AnyBias = _one_of(_sections, "kind")
    _own_bias = AnyBias | None, Field(None, description="What this edit is fitted on, if not the recipe's bias.")
    _steps = [_derived(method.__name__, method, bias=_own_bias) for method in METHODS]
    _any_step = _one_of(_steps, "method")
    Step = Annotated[_any_step, BeforeValidator(_longhand, json_schema_input_type=_any_step | str)]


def method_of(step: Step) -> Method:
    """The step without its bias."""
    method = next(method for method in METHODS if tag(method, "method") == step.method)
    return method(**{key: value for key, value in step if key != "bias"})


def anchored(step: Step, folder: Path) -> Step:
    update: dict[str, Any] = {"bias": step.bias and step.bias.anchored(folder)}
    if isinstance(step, Saved):
        update["path"] = str((folder / Path(step.path).expanduser()).resolve())
    return step.model_copy(update=update)
