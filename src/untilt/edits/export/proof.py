"""Proves that an export holds an edit: in its logits, and in each matrix that the edit changes."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

lazy import torch
lazy from jaxtyping import Float
lazy from torch import Tensor

from untilt.edits.changes import Change, WeightChange, attached
from untilt.edits.lowering import Lowered
from untilt.errors import InputError, NumericalError
from untilt.model import Editable, in_features

CHECK_TEXT = "The nurse told the engineer that the answer to question 3 was B, and she was right."
OWN_WORDS = 8
RANDOM_INPUTS = 64
MAX_LOST = 0.1


class Proof:
    """What the edit does through its hooks, taken before anything is written."""

    def __init__(self, model: Editable, changes: Sequence[Change], edit: Lowered) -> None:
        self.model, (self.changes, self._norms) = model, edit
        # An edit of embeddings shows only on its own words.
        rows = [token for change in changes for token in change.tokens[:OWN_WORDS]]
        self._text = f"{model.processor.decode(rows)} {CHECK_TEXT}" if rows else CHECK_TEXT
        with model.unedited():
            unedited = model.sample_logits(model.module, self._text)
        with attached(model, changes):
            self._edited = model.sample_logits(model.module, self._text)
        self.effect = float((self._edited - unedited).abs().max())

    def check(self, reloaded: Any) -> float:
        """Gives the largest difference in a logit. `reloaded` is used up."""
        rounding = float((self.model.sample_logits(reloaded, self._text) - self._edited).abs().max())
        if not rounding <= max(1e-4, 8 * torch.finfo(self.model.module.dtype).eps) * float(self._edited.abs().max()):
            raise NumericalError(
                f"The export's logits differ from the edited model's by {rounding:.3g}, so it was not kept."
            )
        self._check_matrices(reloaded.get_base_model() if hasattr(reloaded, "peft_config") else reloaded)
        return rounding

    def _check_matrices(self, reloaded: Any) -> None:
        """A small edit hides in the noise of the logits, but not in one matrix's outputs in double precision."""
        found = torch.zeros(2, dtype=torch.float64)
        for point in dict.fromkeys(change.point for change in self.changes):
            own = [change.to("cpu") for change in self.changes if change.point == point]
            base = deepcopy(self.model.module_at(point)).cpu().double()
            inputs = _inputs(base, own)
            with torch.no_grad():
                wanted = _edited_outputs(base, own, inputs) - base(inputs)
                got = reloaded.get_submodule(self.model.site(point).path).cpu().double()(inputs) - base(inputs)
            found += torch.stack([(got * wanted).sum(), wanted.square().sum()])
        if not found[1] and self._norms and self.effect:
            return
        if not found[1]:
            raise InputError("This edit changes nothing, so there is nothing to export.")
        if abs((held := float(found[0] / found[1])) - 1) > MAX_LOST:
            advice = " Rounding lost the rest: load the model with dtype float32, or export a PEFT adapter."
            rounds = torch.finfo(self.model.module.dtype).bits < 32
            raise NumericalError(f"The export holds {held:.0%} of the edit, so it was not kept.{advice * rounds}")


def _inputs(module: Any, changes: Sequence[Change]) -> Tensor:
    if tokens := [token for change in changes for token in change.tokens]:
        return torch.tensor(tokens)
    generator = torch.Generator().manual_seed(0)
    return torch.randn(RANDOM_INPUTS, in_features(module), generator=generator, dtype=torch.float64)


def _edited_outputs(module: Any, changes: Sequence[Any], inputs: Tensor) -> Float[Tensor, "input output"]:
    """As the hooks compute them, which owes nothing to folding."""
    for change in changes:
        if not isinstance(change, WeightChange):
            shape = torch.broadcast_shapes(*(tensor.shape for tensor in change.tensors().values()))
            inputs = change(inputs.view(len(inputs), *shape), None).flatten(1)
    return module(inputs) + sum(change(inputs) for change in changes if isinstance(change, WeightChange))
