"""What language models and classifiers have in common: a module, and named points at which edits attach."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

lazy import torch
lazy from torch import Tensor

from untilt.caching import checksum, digest
from untilt.errors import InputError

from .architecture import Site
from .linear import is_plain

# Each block of hooks has an owner. These are global because one module may be loaded twice.
_suspended: ContextVar[frozenset[object]] = ContextVar("suspended", default=frozenset())
_owners: dict[object, Callable[[], AbstractContextManager[Any]]] = {}
_linked: list[Callable[[], bool]] = []


@contextmanager
def switch(again: Callable[[], AbstractContextManager[Any]]) -> Iterator[Callable[[], bool]]:
    """Yields a function that tells a block of hooks whether it should run. `again` opens another block like it."""
    owner = object()
    _owners[owner] = again
    try:
        yield lambda: owner not in _suspended.get()
    finally:
        del _owners[owner]


@contextmanager
def frozen(root: Any) -> Iterator[None]:
    """No dropout and no gradients for the weights, whatever state the user's model is in. Both are put back."""
    training = [module for module in root.modules() if module.training]
    learning = [weight for weight in root.parameters() if weight.requires_grad] if torch.is_grad_enabled() else []

    def set_all(on: bool) -> None:
        for module in training:
            module.training = on
        for weight in learning:
            weight.requires_grad_(on)

    set_all(False)
    try:
        yield
    finally:
        set_all(True)


@contextmanager
def linking(is_on: Callable[[], bool]) -> Iterator[None]:
    _linked.append(is_on)
    try:
        yield
    finally:
        _linked.remove(is_on)


def has_linked_hooks() -> bool:
    """Whether some hook acts on what it saw at another layer or token. Then a rerun can skip neither."""
    return any(is_on() for is_on in _linked)


def is_edited() -> bool:
    """Whether any hooks are attached, to any model."""
    return bool(_owners)


def check_length(length: int, context: int, model: str, where: str) -> None:
    if length > context:
        raise InputError(
            f"{where}: the prompt has {length:,} tokens, but {model} reads at most {context:,}. "
            "Shorten or remove this example."
        )


class Editable(ABC):
    name: str
    module: Any
    processor: Any
    """The tokenizer or processor that belongs in a checkpoint."""

    @abstractmethod
    def site(self, point: str) -> Site: ...

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The sizes that another model must share for an edit to fit it."""

    @property
    @abstractmethod
    def landmarks(self) -> list[str]:
        """The points of the matrices by whose weights the model is recognised."""

    @abstractmethod
    def sample_logits(self, module: Any, text: str) -> Tensor:
        """The output of `module`, which is this model or a copy, on the text or on a fixed picture."""

    @property
    def dtype(self) -> torch.dtype:
        """That of most weights. transformers gives the first one's, and some models keep a few in float32."""
        floats = (
            weight for weight in self.module.parameters() if weight.is_floating_point() and weight.element_size() > 1
        )
        return max(floats, key=torch.numel).dtype

    def fingerprint(self) -> str:
        """Changes with any weight, for caches."""
        weights = self.module.parameters()
        sums = [checksum(weight) for weight in weights if not weight.is_meta and type(weight.data) is torch.Tensor]
        hidden = len(sums) < len([*self.module.parameters()])  # offloaded or packed, so known only by name
        config = getattr(self.module, "config", None)
        # Which of a PEFT model's adapters are switched on shows in no weight.
        adapters = [
            (layer.active_adapters, layer.disable_adapters)
            for layer in self.module.modules()
            if hasattr(layer, "base_layer")
        ]
        return digest(sums, adapters, hidden and self.name, repr(self.module), config and config.to_diff_dict())

    def module_at(self, point: str) -> Any:
        try:
            module = self.module.get_submodule(self.site(point).path)
        except AttributeError:
            raise InputError(
                f"{type(self.module).__name__} is not supported: it lacks the hook point {point}."
            ) from None
        # A TransformerBridge wraps every module, and still calls the matrices.
        inner = module._modules.get("_original_component")
        return inner if inner is not None and is_plain(inner) else module

    @property
    def is_bridged(self) -> bool:
        return any("_original_component" in module._modules for module in self.module.modules())

    @contextmanager
    def adding(self, point: str, term: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Adds a function of a matrix's input to its output, before any other hook sees that."""
        with switch(lambda: self.adding(point, term)) as is_on:

            def hook(_: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
                return (output + term(inputs[0])).to(output.dtype) if is_on() else output

            with self.module_at(point).register_forward_hook(hook, prepend=True):
                yield

    @contextmanager
    def unedited(self) -> Iterator[None]:
        """Switches off the hooks, and so the edits, that are attached now. Later ones still run."""
        token = _suspended.set(_suspended.get().union(_owners))
        try:
            yield
        finally:
            _suspended.reset(token)


class Snapshot:
    """A model with the hooks, and so the edits, that are on now. It holds no copy of the weights."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._blocks = [again for owner, again in _owners.items() if owner not in _suspended.get()]

    @contextmanager
    def restored(self) -> Iterator[Any]:
        with self.model.unedited(), ExitStack() as stack:
            for again in self._blocks:
                stack.enter_context(again())
            yield self.model
