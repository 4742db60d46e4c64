"""The methods that `auto` chooses among, in the order in which they are recommended, each with a quick form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from untilt.biases.bias import Bias
from untilt.edits.edit import Edit
from untilt.errors import InputError, suggest
from untilt.locators.scan import scan
from untilt.methods.ablate_heads import AblateHeads
from untilt.methods.consistency import Consistency
from untilt.methods.influence import Influence
from untilt.methods.iti import ITI
from untilt.methods.memit import Memit
from untilt.methods.method import Method
from untilt.methods.rome import Rome
from untilt.methods.steerfair import SteerFair
from untilt.verify.guard import Guard

LOCATED_HEADS = 4


@dataclass(frozen=True, eq=False)
class Entrant:
    name: str
    method: Method
    quick_form: Method | Callable[[Any, Any], Method]
    """A function locates the bias first."""

    def quick(self, model: Any, few: Bias, guard: Guard, seed: int) -> Edit:
        method = self.quick_form if isinstance(self.quick_form, Method) else self.quick_form(model, few)
        return method.fit(model, few, guard=guard.lifted(), seed=seed)


def entrants(model: Any, bias: Bias, names: Sequence[str] | None) -> list[Entrant]:
    """Those that suit this model and these examples."""
    listed, suited = _listed(bias.kind()), []
    for name in names or ():
        if name not in (known := list(dict.fromkeys(entrant.method.method for entrant in listed))):
            raise InputError(f"For {bias.kind()}, auto cannot choose '{name}'. {suggest(name, known)}")
    for entrant in listed:
        with suppress(InputError):
            entrant.method.check(model, bias)
            suited += [entrant] * (entrant.method.method in (names or [entrant.method.method]))
    if not suited:
        next(entrant for entrant in listed if not names or entrant.method.method in names).method.check(model, bias)
    return suited


def _listed(kind: str) -> list[Entrant]:
    ablation = Entrant("ablate_heads", AblateHeads(), _located_heads)
    if kind == "option_order":
        return [
            Entrant("consistency", Consistency(), Consistency(epochs=1, settling_epochs=0, questions_per_step=4)),
            Entrant("steerfair", SteerFair(), SteerFair(alpha=0.1, top_k="all")),
            Entrant("iti", ITI(), ITI(alpha=1, top_k=30)),
            ablation,
        ]
    if kind == "counterfactual":
        forms = {"influence": Influence(), "influence of examples": Influence(unlearn="examples")}
        return [Entrant(name, method, method) for name, method in forms.items()]
    if kind == "facts":
        return [Entrant("memit", Memit(), Memit()), Entrant("rome", Rome(), Rome())]
    # rome and memit change only the subjects that they are shown, and held-out examples have others.
    return [Entrant("influence", Influence(), Influence()), ablation]


def _located_heads(model: Any, few: Any) -> Method:
    return AblateHeads(heads=scan(model, few, parts=["head"], verify=LOCATED_HEADS).top_heads(LOCATED_HEADS))
