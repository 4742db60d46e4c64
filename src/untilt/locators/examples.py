"""Each training example's influence on a classifier's bias (Chen et al., 2023)."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

lazy import pandas
lazy import torch
lazy from jaxtyping import Float
lazy from PIL import Image
lazy from torch import Tensor

from untilt.biases import ClassifierPairs, class_indices
from untilt.biases.pair_tables import Pairs
from untilt.curvature.hessian import LastLayer, hessian, residuals, solve
from untilt.curvature.kfac import inner_points, kronecker_effects
from untilt.data.cases import Case
from untilt.model import Classifier, modality_of_input, open_image
from untilt.report.drawable import Drawable

# Just enough to invert a softmax's Hessian, which is singular. Kronecker factors are rougher, and get more.
DAMPING = 1e-3
KRONECKER_DAMPING = 0.1
SHOWN = 10
THUMBNAIL = 96


@dataclass(frozen=True, eq=False, repr=False)
class Influences(Drawable):
    """For each training example, the bias that would go if the last layer were trained without it."""

    bias: ClassifierPairs
    level: float
    examples: list[Case]
    effects: Float[Tensor, "example"]

    def most_harmful(self, count: int) -> list[int]:
        """Indices of the training examples that add the most bias."""
        return self.effects.argsort(descending=True, stable=True)[:count].tolist()

    def most_helpful(self, count: int) -> list[int]:
        """Indices of those that take the most away."""
        return self.effects.argsort(stable=True)[:count].tolist()

    def to_frame(self) -> pandas.DataFrame:
        """A row for each example, the most harmful first."""
        rows = [(self.bias.describe_example(case), case.label, case.group) for case in self.examples]
        frame = pandas.DataFrame(rows, columns=["example", "label", "group"]).assign(effect=self.effects.numpy())
        return frame.sort_values("effect", ascending=False)

    def to_json(self) -> dict[str, Any]:
        def entry(index: int) -> dict[str, Any]:
            case = self.examples[index]
            about = {"index": index, "where": case.where, "text": self.bias.describe_example(case), "label": case.label}
            return about | {"effect": float(self.effects[index]), "picture": _thumbnail(case.given)}

        ends = {"harmful": self.most_harmful(SHOWN), "helpful": self.most_helpful(SHOWN)}
        influence = {"examples": len(self.examples), **{name: [*map(entry, chosen)] for name, chosen in ends.items()}}
        return {"bias": self.bias.summary(), "level": self.level, "influence": influence, "notes": self.bias.notes}


@dataclass(frozen=True)
class Training:
    """The training examples as the last layer sees them."""

    layer: LastLayer
    inputs: Float[Tensor, "example input"]
    residuals: Float[Tensor, "example output"]
    curvature: Float[Tensor, "parameter parameter"]

    @classmethod
    def of(cls, model: Classifier, examples: list[Case]) -> Training:
        reading = model.read([case.given for case in examples], "Reading training examples")
        layer, classes = LastLayer.of(model, reading), max(reading.logits.shape[1], 2)
        targets = torch.nn.functional.one_hot(class_indices(examples, model.class_names, classes), classes)
        inputs, logits = layer.inputs(reading), reading.logits.double()
        return cls(layer, inputs, residuals(logits, targets), hessian(inputs, logits))

    def effects(self, bias: ClassifierPairs, pairs: Pairs, damping: float) -> Float[Tensor, "example"]:
        """Without z the weights move by H⁻¹∇L(z)/n, and so the bias falls by −∇BᵀH⁻¹∇L(z)/n."""
        with torch.enable_grad():
            step = self.layer.no_step(pairs).requires_grad_()
            [gradient] = torch.autograd.grad(
                bias.scores(self.layer.table(pairs, step)).sum() / pairs.paired.sum(), step
            )
        return -((self.inputs @ solve(self.curvature, gradient, damping).T) * self.residuals).sum(-1) / len(self.inputs)


def explain(
    model: Any, bias: ClassifierPairs, *, layers: Sequence[int] = (), damping: float | None = None
) -> Influences:
    """Ranks the training examples by how much of the bias they cause.

    Args:
        layers: Look through the MLPs of these layers, with Kronecker factors, and not through the last layer.
        damping: Added to the Hessian's diagonal, for features scaled to unit mean square. With `layers` it is a share
            of the mean eigenvalue.
    """
    target = bias.ready(model)
    bias.check_has_classes(target, "The influences of examples")
    examples = bias.training()
    if layers:
        points = inner_points(target, layers)
        whole, effects = kronecker_effects(target, bias, examples, points, damping or KRONECKER_DAMPING)
        return Influences(bias, whole, examples, effects)
    pairs = bias.pairs(target, "Reading pairs")
    training = Training.of(target, examples)
    level = bias.scores(training.layer.table(pairs)).sum() / pairs.paired.sum()
    return Influences(bias, float(level), examples, training.effects(bias, pairs, damping or DAMPING))


def _thumbnail(given: Any) -> str | None:
    """A PNG in base 64, for a picture or for a tensor shaped like one."""
    if modality_of_input(given) == "image":
        image = open_image(given)
    elif isinstance(given, torch.Tensor) and given.ndim == 3 and len(given) in (1, 3):
        values = given.float().cpu() - given.min().cpu()
        image = Image.fromarray(
            (255 * values / values.max().clamp(min=1e-9)).byte().expand(3, -1, -1).permute(1, 2, 0).numpy()
        )
    else:
        return None
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
