"""The base of everything that a recipe can hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from untilt.errors import InputError, suggest


class Settings(BaseModel):
    """Frozen, and strict about keys: a misspelt one is an error."""

    # Schemas are built on first use, or every command would wait for them all.
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {suggest(str(key), cls.model_fields)}")
        return given

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_switches_for_numbers(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        """pydantic reads `false` as 0, which would make a limit that was to be lifted the strictest."""
        made = validate(given)
        for key, value in given.items() if isinstance(given, dict) else ():
            if isinstance(value, bool) and type(getattr(made, key, None)) in (int, float):
                raise ValueError(f"`{key}` takes a number, not {str(value).lower()}.")
        return made

    @classmethod
    def parse(cls, given: Any) -> Self:
        """Like `model_validate`, but the first fault becomes one plain sentence."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InputError(_explain(error, given)) from None


def tag(settings: type[Settings], field: str) -> str:
    """The name by which a recipe asks for this class."""
    return get_args(settings.model_fields[field].annotation)[0]


def _explain(error: ValidationError, given: Any) -> str:
    # A union reports once for each member. The deepest report comes from the member that the user meant.
    fault = max(error.errors(), key=lambda fault: (len(fault["loc"]), fault["type"] == "value_error"))
    place = _place(fault["loc"], given)
    context = fault.get("ctx", {})
    match fault["type"]:
        case "missing":
            message = f"the key '{fault['loc'][-1]}' is missing."
        case "union_tag_not_found":
            message = f"the key {context['discriminator']} is missing."
        case "union_tag_invalid":
            known = context["expected_tags"].replace("'", "").split(", ")
            message = f"unknown {context['discriminator'].strip(chr(39))} '{context['tag']}'. "
            message += suggest(context["tag"], known)
        case "value_error":
            message = str(context["error"])
        case _:
            message = f"{fault['msg']}, not {fault['input']!r:.80}."
    return f"{place}: {message}" if place else message


def _place(location: tuple[int | str, ...], given: Any) -> str:
    """The dotted path to a fault, without the names of union members that pydantic puts in it."""
    steps = []
    for step in location:
        if (isinstance(given, dict) and step in given) or (isinstance(given, list) and isinstance(step, int)):
            steps.append(str(step))
            given = given[step]  # type: ignore[index]
    return ".".join(steps)
