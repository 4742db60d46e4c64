"""A classifier whose last layer is linear: any PyTorch module, or a Hugging Face text or image classifier."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

lazy import torch
lazy from jaxtyping import Float, Int
lazy from PIL import Image
lazy from torch import Tensor

from untilt.errors import InputError, NumericalError
lazy from untilt.model import kernels

from .architecture import Site
from .editable import Editable, frozen
from .pictures import open_image
from .room import token_budget
from .sharing import from_all, own_share

Modality = Literal["tensor", "text", "image"]
MODALITIES: dict[str, Modality] = {"ForSequenceClassification": "text", "ForImageClassification": "image"}
BATCH_SIZES = {"tensor": 512, "image": 16}
HOOK_IN = ".hook_in"
LANDMARKS = 16


class Reading(NamedTuple):
    """What goes into the last layer, and what comes out."""

    point: str
    features: Float[Tensor, "example feature"]
    logits: Float[Tensor, "example output"]


def modality_of(class_name: str) -> Modality | None:
    return next((modality for ending, modality in MODALITIES.items() if class_name.endswith(ending)), None)


def modality_of_input(given: Any) -> Modality:
    if isinstance(given, str | tuple):
        return "text"
    return "tensor" if isinstance(given, torch.Tensor) else "image"


class ClassifierSpec:
    """All that is known of a classifier before its weights load."""

    def __init__(
        self, name: str, class_name: str, config: Any = None, find_processor: Callable[[], Any] = lambda: None
    ) -> None:
        self.name, self.class_name, self.config, self.find_processor = name, class_name, config, find_processor
        self.modality: Modality = (config and modality_of(class_name)) or "tensor"
        if getattr(config, "problem_type", None) in ("regression", "multi_label_classification"):
            raise InputError(f"{name} is made for {config.problem_type}, and untilt needs one class for each input.")

    @cached_property
    def processor(self) -> Any:
        return self.find_processor()

    @property
    def class_names(self) -> list[str]:
        return [self.config.id2label[index] for index in range(self.config.num_labels)] if self.config else []

    @property
    def context(self) -> int:
        return min(self.processor.model_max_length, getattr(self.config, "max_position_embeddings", 10**9))

    @property
    def can_pad(self) -> bool:
        return bool(self.processor.pad_token) and self.config.pad_token_id is not None

    def tokenised(self, texts: Sequence[Any], **options: Any) -> Any:
        """A tuple is a pair of texts, such as a premise and a hypothesis."""
        return self.processor(list(texts), verbose=False, **options)


class Classifier(ClassifierSpec, Editable):
    """What `untilt.load` returns for a classifier. `module` is the user's own."""

    def __init__(self, spec: ClassifierSpec, module: Any) -> None:
        super().__init__(spec.name, spec.class_name, spec.config, lambda: spec.processor)
        self.module = module
        self._linears = {
            layer: path + HOOK_IN for path, layer in module.named_modules() if isinstance(layer, torch.nn.Linear)
        }
        if not self._linears:
            raise InputError(f"{self.name} has no linear layer, and a classifier must end in one.")

    def __repr__(self) -> str:
        return f"Classifier({self.name!r})"

    def site(self, point: str) -> Site:
        return Site(point.removesuffix(HOOK_IN), is_input=True)

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self._linears), *[*self._linears][-1].weight.shape

    @property
    def landmarks(self) -> list[str]:
        return [*self._linears.values()][-LANDMARKS:]

    def sample_logits(self, module: Any, text: str) -> Tensor:
        with torch.no_grad():
            return self._call(module, [text if self.modality == "text" else Image.radial_gradient("L")])

    @property
    def inner_points(self) -> list[str]:
        """The last matrix of each block's MLP. In a network without blocks, every linear layer before the last."""
        *earlier, _ = self._linears.items()
        narrowing = [point for layer, point in earlier if layer.in_features > layer.out_features and self.config]
        return narrowing or [point for _, point in earlier]

    @cached_property
    def embedding_point(self) -> str:
        embedding = self.module.get_input_embeddings()
        return next(path for path, layer in self.module.named_modules() if layer is embedding) + HOOK_IN

    def rounds[Result](
        self, inputs: Sequence[Any], work: Callable[[Sequence[int]], Result], label: str | None = None
    ) -> Iterator[list[Result]]:
        """Calls `work` with the indices of each batch, texts of like length together. See `batching.py`."""
        return own_share(work, self._batches(inputs), label, len(inputs))

    def _batches(self, inputs: Sequence[Any]) -> Iterator[Sequence[int]]:
        if self.modality != "text":
            size = BATCH_SIZES[self.modality]
            yield from (range(start, min(start + size, len(inputs))) for start in range(0, len(inputs), size))
            return
        lengths = [len(tokens) for tokens in self.tokenised(inputs)["input_ids"]]
        order, start = sorted(range(len(inputs)), key=lambda index: -lengths[index]), 0
        budget = token_budget(self) * self.can_pad
        while start < len(order):
            yield (batch := order[start : start + max(budget // max(lengths[order[start]], 1), 1)])
            start += len(batch)

    def read(self, inputs: Sequence[Any], label: str | None = None) -> Reading:
        def work(indices: Sequence[int]) -> tuple[Sequence[int], Reading]:
            return indices, self.read_batch([inputs[index] for index in indices])

        with torch.no_grad():
            order, parts = zip(*from_all(self.rounds(inputs, work, label), "cpu"), strict=True)
        back = torch.tensor([*chain(*order)]).argsort()
        features, logits = (
            torch.cat([part.features for part in parts])[back],
            torch.cat([part.logits for part in parts])[back],
        )
        if not logits.isfinite().all():
            first = int((~logits.isfinite()).any(-1).nonzero()[0])
            raise NumericalError(f"The output of {self.name} is not finite for input {first + 1}.")
        return Reading(parts[0].point, features, logits)

    def owners(self, inputs: list[Any], tokens: int) -> Int[Tensor, "token"]:
        """Which input each of a matrix's `tokens` rows belongs to, or -1 for padding."""
        owners = torch.arange(len(inputs)).repeat_interleave(tokens // len(inputs))
        if self.modality == "text":
            real = self.tokenised(inputs, padding=len(inputs) > 1, return_tensors="pt")["attention_mask"].flatten()
            return owners.masked_fill(real == 0, -1) if len(real) == tokens else owners
        return owners

    def read_batch(self, inputs: list[Any]) -> Reading:
        """One pass, which is differentiable."""
        last: list[Any] = []

        def note(layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
            last[:] = self._linears[layer], arguments[0], output

        handles = [layer.register_forward_hook(note) for layer in self._linears]
        try:
            output = self._call(self.module, inputs).reshape(len(inputs), -1)
        finally:
            for handle in handles:
                handle.remove()
        point, features, logits = (
            last[0],
            *(part.float().cpu().reshape(len(inputs), -1, part.shape[-1]) for part in last[1:]),
        )
        if logits.shape[-1] == output.shape[-1]:
            # A decoder scores every token and keeps one.
            kept = torch.arange(len(inputs)), (logits - output[:, None]).abs().sum(-1).argmin(-1)
            features, logits = features[kept], logits[kept]
            readings = logits, logits.log_softmax(-1), logits.softmax(-1), logits.sigmoid()
            if any(torch.allclose(output, reading, atol=0.05, rtol=0.02, equal_nan=True) for reading in readings):
                return Reading(point, features, logits)
        raise InputError(
            f"The output of {self.name} is not that of its last linear layer, nor a softmax or sigmoid of it."
        )

    def _call(self, module: Any, inputs: list[Any]) -> Tensor:
        weight = next(module.parameters())
        with frozen(module), kernels.fast_kernels(module):
            if self.modality == "tensor":
                batch = torch.stack(inputs).to(weight.device)
                output = module(batch.to(weight.dtype) if batch.is_floating_point() else batch)
            elif self.modality == "text":
                output = module(
                    **self.tokenised(inputs, padding=len(inputs) > 1, return_tensors="pt").to(weight.device)
                )
            else:
                pixels = self.processor([open_image(image) for image in inputs], return_tensors="pt")["pixel_values"]
                output = module(pixel_values=pixels.to(weight))
        return getattr(output, "logits", output).float().cpu()
