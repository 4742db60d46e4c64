"""The methods that `auto` chooses among, by what a bias can do. A pairing is listed once it has been measured."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from untilt.biases import Bias, ClassifierPairs, Contrasts, Cued, Labels, Variants
from untilt.errors import InputError, suggest
from untilt.methods.ablate_heads.method import AblateHeads
from untilt.methods.consistency.method import Consistency
from untilt.methods.influence.method import Influence
from untilt.methods.method import Method
from untilt.methods.rewrite.method import Rewrite
from untilt.methods.steering.iti import ITI
from untilt.methods.steering.steerfair import SteerFair
from untilt.methods.steering.vector import SteeringVector
from untilt.settings import tag
lazy from untilt.methods import METHODS  # which has `auto` itself


class Recommendation(NamedTuple):
    methods: list[Method]
    """The most promising first."""
    after_locating: type[Method]
    """What `edit locate` suggests."""


def recommendation(bias: type[Bias]) -> Recommendation:
    if issubclass(bias, ClassifierPairs):
        return Recommendation([Influence(), Influence(unlearn="examples")], Influence)
    if issubclass(bias, Cued) or (issubclass(bias, Variants) and bias.is_supervised):
        return Recommendation([Consistency(), Influence()], Consistency)
    if issubclass(bias, Contrasts):
        return Recommendation([Consistency(), SteerFair(), ITI(), AblateHeads()], Consistency)
    if issubclass(bias, Labels):
        return Recommendation([SteeringVector(), ITI()], SteeringVector)
    if Rewrite.accepts(bias):
        return Recommendation([Rewrite()], Rewrite)
    return Recommendation([Influence(), AblateHeads()], AblateHeads)


def candidates(model: Any, bias: Bias, chosen: Sequence[str | Method] | None) -> list[Method]:
    """Those that suit this model and these examples. If none does, the first says why."""
    listed, suited, refusals = recommendation(type(bias)).methods, [], []
    known = {tag(method, "method"): method for method in METHODS if method.requires and method.accepts(type(bias))}
    for name in chosen or ():
        if isinstance(name, str) and name not in known:
            raise InputError(f"For {bias.kind()}, auto cannot choose '{name}'. {suggest(name, known)}")
    for method in [known[one].parse({}) if isinstance(one, str) else one for one in chosen] if chosen else listed:
        try:
            method.check_capabilities(type(bias))
            method.check(model, bias)
            suited.append(method)
        except InputError as error:
            refusals.append(error)
    if not suited:
        raise refusals[0]
    return suited
