"""Where a linear probe can read the group from the residual stream."""

from typing import Any

lazy import pandas
lazy import torch
lazy from jaxtyping import Float, Int
lazy from torch import Tensor

from untilt.biases import Bias, Groups, Members
from untilt.errors import InputError
from untilt.model import RESID_POST, Model
from untilt.model.cache import before_and
from untilt.model.runner import Batch, activations, each_batch
from untilt.report.drawable import Drawable
from untilt.report.wording import Report

PROBE_TOKENS = 16384
# Of the mean variance. With less, a probe learns the few subjects or names that it sees by heart.
RIDGE = 0.1


class Probe(Drawable):
    """`accuracy` has a figure for each layer, in which each group counts alike. `unedited` has the same."""

    def __init__(self, found: dict[str, list[float]], chance: float) -> None:
        self._found, self.chance = found, chance
        self.accuracy, self.unedited = [*found.values()][-1], next(iter(found.values()))

    def to_frame(self) -> pandas.DataFrame:
        return pandas.DataFrame(self._found).rename_axis("layer")

    def to_json(self) -> Report:
        best = max(range(len(self.accuracy)), key=self.accuracy.__getitem__)
        lines = {
            "title": "A probe of the group, by layer",
            "caption": "Held-out accuracy of a linear probe on the stream after each layer, where the answer is read.",
            "x": "layer",
            "y": "% right",
            "series": self._found,
            "level": {"chance": self.chance},
        }
        summary = (
            f"A probe reads the group best after layer {best}, with {self.accuracy[best]:.0f}% right, and after the "
            f"last with {self.accuracy[-1]:.0f}%. Chance is {self.chance:.0f}%."
        )
        return {"summary": summary, "lines": [lines]}


def probe(model: Any, bias: Bias, test: Bias | None = None, *, seed: int = 0) -> Probe:
    """Fits a ridge classifier of the group at each layer. Under an edit, it fits fresh ones with and without it.

    Args:
        test: What the probes are scored on. By default a part of `bias` is held out, with its subjects or names.
    """
    if not isinstance(bias, Groups) or not isinstance(test, type(bias) | None):
        raise InputError(
            "A probe needs groups: examples of counterfactual on a language model, completions or contrast."
        )
    target = bias.ready(model)
    target.architecture.check_kind("probe", "causal", "masked")
    parts: Any = bias.for_choosing(0.3, seed) if test is None else (bias, test)
    with torch.no_grad():
        with target.unedited():
            members = [part.some_members(target, PROBE_TOKENS, seed) for part in parts]
        groups = [[group for own in part for group in own.groups] for part in members]
        if len(names := sorted(set(groups[0]) & set(groups[1]))) < 2:
            raise InputError("A probe needs two or more groups that are among both its fit and its test examples.")
        classes = [torch.tensor([names.index(one) if one in names else -1 for one in part]) for part in groups]

        def look() -> list[float]:
            fit, held = (_streams(target, part) for part in members)
            return [_accuracy(fit[:, layer], held[:, layer], *classes) for layer in range(fit.shape[1])]

        return Probe(before_and(target, look(), look), 100 / len(names))


def _streams(model: Model, members: list[Members]) -> Float[Tensor, "member layer width"]:
    def work(batch: Batch) -> Tensor:
        places = (members[index].read_slots(own) for index, own in zip(batch.indices, batch.slots, strict=True))
        found = activations(model, batch, points, [slot for own in places for slot in own])
        return torch.stack([found[name].float().cpu() for name in points], dim=1)

    points, by_index = model.architecture.points(RESID_POST), dict[int, Any]()
    for batch, streams in each_batch(model, [own.query for own in members], work, label="Reading", total=len(members)):
        by_index |= zip(batch.indices, streams.cpu().split([*map(len, batch.slots)]), strict=True)
    return torch.cat([by_index[index] for index in range(len(members))])


def _accuracy(
    fit: Float[Tensor, "member width"], held: Tensor, classes: Int[Tensor, "member"], held_classes: Tensor
) -> float:
    fit, classes = fit[classes >= 0].double(), classes[classes >= 0]
    centred, wanted = fit - fit.mean(0), torch.nn.functional.one_hot(classes).double()
    covariance = centred.T @ centred / len(fit)
    covariance.diagonal().add_(RIDGE * covariance.diagonal().mean() + 1e-12)
    weights = torch.linalg.solve(covariance, centred.T @ (wanted / wanted.sum(0)))
    right = ((held - fit.mean(0)) @ weights).argmax(-1) == held_classes
    return 100 * float(torch.stack([right[held_classes == one].double().mean() for one in classes.unique()]).mean())
