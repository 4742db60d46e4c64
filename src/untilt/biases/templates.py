"""Scores of prompts that share templates. Within a template the subject decides, and between them all the rest."""

from collections.abc import Hashable, Sequence

lazy import torch
lazy from jaxtyping import Bool, Float
lazy from torch import Tensor

from .criteria import contrast_and_ranking, covariance, mean_product


class Templates:
    def __init__(self, keys: Sequence[Hashable]) -> None:
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        self.numbers = torch.tensor([numbers[key] for key in keys])
        self.sizes = self.numbers.bincount()
        members = self.numbers.argsort(stable=True)
        # Templates of one size are worked on together.
        sizes = self.sizes[self.numbers[members]]
        self._shared = [members[sizes == size].view(-1, size) for size in self.sizes.unique().tolist() if size > 1]

    def means(self, scores: Float[Tensor, "example"], counted: Bool[Tensor, "example"] | None = None) -> Tensor:
        """For each example, the mean of its template."""
        weights = torch.ones_like(scores) if counted is None else counted.to(scores)
        totals, counts = (self.numbers.bincount(part) for part in (weights * scores, weights))
        return (totals / counts.clamp(min=1))[self.numbers].to(scores)

    def spread(self, scores: Float[Tensor, "example ..."], weights: Float[Tensor, "resample example"]) -> Tensor:
        """The pooled sample standard deviation within templates."""
        flat = scores.double().reshape(len(scores), -1)
        squares, freedom = flat.new_zeros(len(weights), flat.shape[1]), flat.new_zeros(len(weights), 1)
        for own in self._shared:
            values, drawn = flat[own], weights[:, own].transpose(0, 1)  # template first, then resample
            count = drawn.sum(-1, keepdim=True)
            squares = squares + (drawn @ values.square() - (drawn @ values).square() / count.clamp(min=1)).sum(0)
            freedom += (count - 1).clamp(min=0).sum(0)
        return (squares.clamp(min=1e-24) / freedom.clamp(min=1)).sqrt().reshape(len(weights), *scores.shape[1:])

    def kept(self, before: Float[Tensor, "example"], after: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """How well the differences between templates survive, by an analysis of variance."""
        means = [self.means(scores) for scores in (before, after)]
        leans = [scores - mean for scores, mean in zip((before, after), means, strict=True)]
        pooled = len(before) / max(len(before) - len(self.sizes), 1)

        def within(one: int, other: int) -> Tensor:
            return pooled * mean_product(leans[one], leans[other], weights)

        def between(one: int, other: int) -> Tensor:
            # A template's mean holds a little of its subjects' bias, which an edit is right to remove.
            return covariance(means[one], means[other], weights) - within(one, other) * (len(self.sizes) - 1) / len(
                before
            )

        return contrast_and_ranking(between(0, 0), between(0, 1), between(1, 1), within(0, 0))
