"""Fast Model Debiasing (Chen et al., 2023): Newton steps that unlearn a bias."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from untilt.biases import ClassifierBias, ClassifierPairs, TokenBias, Variants
from untilt.curvature.gram import whitenings
from untilt.curvature.moments import FACTOR_TOKENS, general_windows, moments
from untilt.edits.changes import attached
from untilt.errors import InputError
from untilt.locators.scan import scan
from untilt.methods.method import Cost, Fitted, Published, within_guard
from untilt.model import MLP_POST, Classifier, Model, Z, point
from untilt.verify.guard import Guard

from .embeddings import merge_words
from .gauss_newton import TextProblem
from .last_layer import HELD_OUT, LastLayerUpdates

# A step in these layers carries over best to unseen examples. One in the last layers hardly does.
# MLPs did better in GPT-2 and attention in BERT, and a mix did general text the least harm.
MATRICES = ((0.52, MLP_POST), (0.6, Z), (0.68, MLP_POST), (0.76, Z))
# With fewer distinct pairs, a held-out quarter cannot tell two updates apart.
MIN_TO_COMPARE = 8
# About a minute of scanning on a CPU.
LOCATING_TOKENS = 2048
# More damping favours the directions that much text shares. They carry over better, and do more harm.
KEY_DAMPING, GRADIENT_DAMPING = 1.0, 0.3


class Influence(Published):
    """Unlearns a bias from a classifier's last layer or embeddings, or from a few of a language model's matrices."""

    requires = (Variants, TokenBias | ClassifierBias)
    paper_settings = {"single_step": True, "layers": "last"}
    method: Literal["influence"] = "influence"
    layers: Annotated[list[NonNegativeInt], Field(min_length=1)] | Literal["located", "last", "embeddings"] | None = (
        None
    )
    """A language model's MLPs; `located` takes the four whose ablation removes the most, and `last` the last. By
    default, two MLPs and two attention layers. A classifier's `last` layer or `embeddings`; by default the better.
    """
    unlearn: Literal["attribute", "examples"] = "attribute"
    """`attribute` needs only the pairs. `examples` removes the most harmful of a classifier's training examples."""
    single_step: bool = False
    """The paper's one step, H⁻¹(∇L(c) − ∇L(c̄)). Examples are always unlearnt in one, H⁻¹Σ∇L(z)."""
    step_size: PositiveFloat | None = None
    """Of the single step for the attribute, which easily overshoots. By default it is chosen on held-out pairs."""
    top_k: PositiveInt | None = None
    """How many examples to unlearn. By default it is chosen on held-out pairs, up to a tenth of them."""
    damping: PositiveFloat | None = None
    """Added to the curvature's diagonal, for features of unit mean square.

    By default 1 and 0.3 for the two Kronecker factors, 0.01 over the number of pairs for a classifier's default
    update, and 0.001 for its others.
    """
    overshoot: bool = False
    """Whether a language model's fit examples may be pushed past fair. The task guard refuses that, unless lifted."""
    tokens: int = Field(44_000, ge=256)
    """For a language model: about how many tokens of examples are used, large domains giving way. Time is quadratic."""
    statistics_tokens: int = Field(FACTOR_TOKENS, ge=256)
    """How much general text a language model's Kronecker factors are gathered on. They are cached."""

    @model_validator(mode="after")
    def _settings_belong_together(self) -> Self:
        if self.preset and not self.single_step:
            raise ValueError("`preset: paper` takes a single step.")
        if self.top_k and self.unlearn != "examples":
            raise ValueError("`top_k` needs `unlearn: examples`.")
        if self.step_size and not (self.single_step and self.unlearn == "attribute"):
            raise ValueError("`step_size` needs `single_step: true` and `unlearn: attribute`.")
        return self

    def cost(self, bias: Any, tokens: float) -> Cost:
        own = min(tokens, self.tokens)
        # Each token's whitened keys and gradients take as much room as a row of each moment.
        return Cost(2 * self.statistics_tokens + 7 * own, moments=6 + own / 1000)

    def check(self, model: Any, bias: Any) -> None:
        if isinstance(bias, ClassifierBias):
            bias = bias.as_pairs()
            if self.layers not in (None, "last", "embeddings"):
                raise InputError("In a classifier, `layers` is `last` or `embeddings`.")
            if self.unlearn == "examples" or self.single_step:
                bias.check_has_classes(model, "`unlearn: examples` and `single_step`")
            if self.layers == "embeddings" and not self._may_merge_words(model):
                raise InputError("`layers: embeddings` needs a text classifier, and goes with the default update only.")
            if self.unlearn == "examples":
                bias.training()
            return
        model.architecture.check_kind("The method influence", "causal", "masked")
        if self.unlearn == "examples" or self.layers == "embeddings":
            raise InputError("`unlearn: examples` and `layers: embeddings` are for classifiers.")
        if self.layers:
            model.architecture.check_mlps(self.method)
        for layer in self.layers if isinstance(self.layers, list) else ():
            model.architecture.check_layer(layer)

    def _fit(self, model: Any, bias: Any, guard: Guard, seed: int) -> Fitted:
        limits = guard.lifted() if self.preset else guard
        if isinstance(bias, ClassifierBias):
            fitted = self._fit_classifier(model, bias.as_pairs(), limits, seed)
            return fitted if self.step_size or self.top_k else within_guard(model, fitted, limits)
        matrices = self._matrices(model, bias, seed)
        points, layers = [point(*matrix) for matrix in matrices], sorted({layer for layer, _ in matrices})
        found = moments(model, general_windows(model, guard, self.statistics_tokens), points, ("keys", "gradients"))
        whiten = whitenings(found, self.damping or KEY_DAMPING, self.damping or GRADIENT_DAMPING)
        problem = TextProblem.of(model, bias.varying().hiding_labels(), whiten, self.tokens, seed)
        fitted = (
            problem.single_step(self.step_size, limits) if self.single_step else problem.solved(self.overshoot, guard)
        )
        return fitted._replace(findings={"layers": layers})

    def _fit_classifier(self, model: Classifier, bias: ClassifierPairs, guard: Guard, seed: int) -> Fitted:
        updates = {"last": self._fit_last_layer, "embeddings": merge_words}
        if self.layers or not self._may_merge_words(model) or len(set(bias.bootstrap_clusters())) < MIN_TO_COMPARE:
            return updates[str(self.layers or "last")](model, bias, guard, seed)
        rest, held = bias.split(HELD_OUT, seed)

        def bias_left(update: Any) -> float:
            with attached(model, update(model, rest, guard, seed).changes):
                return held.figures(held.table(model))[bias.headline]

        return min(updates.values(), key=bias_left)(model, bias, guard, seed)

    def _fit_last_layer(self, model: Classifier, bias: ClassifierPairs, guard: Guard, seed: int) -> Fitted:
        updates = LastLayerUpdates(model, bias, guard, seed, self.damping)
        if self.unlearn == "examples":
            return updates.without_examples(self.top_k)
        return updates.single_step(self.step_size) if self.single_step else updates.minimum()

    def _may_merge_words(self, model: Any) -> bool:
        return model.modality == "text" and self.unlearn == "attribute" and not self.single_step

    def _matrices(self, model: Model, bias: TokenBias, seed: int) -> list[tuple[int, str]]:
        if self.layers is None:  # a mixture of experts has no one last matrix in an MLP
            sites, layers = model.architecture.block_sites, model.architecture.n_layers
            return sorted({(int(depth * layers), site if site in sites else Z) for depth, site in MATRICES})
        if self.layers == "last":
            return [(model.architecture.n_layers - 1, MLP_POST)]
        if isinstance(self.layers, list):
            return [(layer, MLP_POST) for layer in sorted(set(self.layers))]
        found = scan(model, bias.affordable(model, LOCATING_TOKENS, seed), parts=["mlp"])
        return [(layer, MLP_POST) for layer in sorted(found.top_layers(len(MATRICES)))]
