"""A Hugging Face model, untouched, with its hook points."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

lazy import torch
lazy import transformers
lazy from torch import Tensor

from untilt.errors import InputError

from .architecture import MLP_POST, RESID_PRE, Architecture, Site, Z, point
from .editable import Editable, check_length, frozen, linking, switch
from .layout import CallWatcher, Layout, current_layout
from .linear import in_features
from .objective import OBJECTIVES, Causal
from .shadow import shadowed
from .text import Text, Tokens
lazy from .cache import Cache, Names, run_with_cache

PASSAGE_TOKENS = 256

type Hook = Callable[[Tensor, Layout], Tensor | None]
"""Gets `[row, column, feature]`, or `[row, column, head, d_head]` at `hook_z`. May return a replacement."""
type Hooks = Mapping[str, Hook] | Iterable[tuple[str, Hook]]


class ModelSpec:
    """All that is known of a model before its weights load: enough to refuse bad input."""

    def __init__(self, name: str, architecture: Architecture, find_processor: Callable[[], Any]) -> None:
        self.name = name
        self.architecture, self.class_name = architecture, architecture.name
        self.find_processor = find_processor

    @cached_property
    def processor(self) -> Any:
        return self.find_processor()

    @cached_property
    def text(self) -> Text:
        return Text(self.processor)

    @property
    def objective(self) -> Causal:
        return OBJECTIVES[self.architecture.kind](self.text)

    @property
    def tokenizer(self) -> Any:
        return self.text.tokenizer

    def windows(self, passages: Iterable[str], budget: int) -> list[Tokens]:
        """The first passages, tokenised and cut to a length that the model reads, up to about `budget` tokens."""
        before, after = self.text.markers[0], self.objective.closing
        size = min(PASSAGE_TOKENS, self.architecture.context) - len(before) - len(after)
        windows: list[Tokens] = []
        for passage in passages:
            [tokens] = self.text.encode([passage], bare=True)
            for offset in range(0, len(tokens) - 2, size):
                windows.append((*before, *tokens[offset : offset + size], *after))
                budget -= len(windows[-1])
                if budget <= 0:
                    return windows
        return windows

    def check_length(self, length: int, where: str) -> None:
        check_length(length, self.architecture.context, self.name, where)


class Model(ModelSpec, Editable):
    """What `untilt.load` returns. `module` is the user's own transformers model."""

    def __init__(self, spec: ModelSpec, module: Any) -> None:
        super().__init__(spec.name, spec.architecture, lambda: spec.processor)
        self.module, self.text_module = module, module.get_submodule(spec.architecture.text_module)
        self._spec = spec
        self.memo: dict[Any, Any] = {}
        """Findings about the unedited model that are worth keeping, such as how it begins an answer."""
        for name in self.architecture.points(Z):
            self.module_at(name)

    @staticmethod
    def required(model: Editable, what: str) -> Model:
        if not isinstance(model, Model):
            raise InputError(f"{what} needs a language model, and {model.name} is a classifier.")
        return model

    @cached_property
    def text(self) -> Text:
        return self._spec.text

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.architecture.n_layers} layers × {self.architecture.n_heads} heads)"

    @property
    def device(self) -> torch.device:
        """Where inputs go. An offloaded module takes them from the CPU."""
        device = self.module.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def dtype(self) -> torch.dtype:
        return self.module.get_input_embeddings().weight.dtype

    def head_size(self, layer: int) -> int:
        return in_features(self.module_at(point(layer, Z))) // self.architecture.n_heads

    @property
    def head_shape(self) -> tuple[int, int, int]:
        """Layers, heads, and the size of a head in the first layer."""
        return self.architecture.n_layers, self.architecture.n_heads, self.head_size(0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.head_shape

    @property
    def landmarks(self) -> list[str]:
        sites = [site for site in (Z, MLP_POST) if site in self.architecture.block_sites]
        return [name for site in sites for name in self.architecture.points(site)]

    def site(self, point: str) -> Site:
        return self.architecture.site(point)

    def projection(self, layer: int, which: str) -> tuple[Any, slice]:
        """The module that gives a layer's queries, keys or values, and their columns in its output."""
        block, paths = self.module_at(point(layer, RESID_PRE)), self.architecture.projections
        if which in paths:
            return block.get_submodule(paths[which]), slice(None)
        # Other joint matrices order their columns each in its own way.
        if "qkv" in paths and isinstance(joint := block.get_submodule(paths["qkv"]), transformers.Conv1D):
            return joint, slice("qkv".index(which) * joint.nx, ("qkv".index(which) + 1) * joint.nx)
        raise InputError(f"{self.class_name} computes queries, keys and values in one, so they cannot be told apart.")

    def sample_logits(self, module: Any, text: str) -> Tensor:
        [tokens] = self.text.encode([text])
        ids = torch.tensor([tokens[: self.architecture.context]], device=module.device)
        with torch.no_grad(), frozen(module):
            return module.get_submodule(self.architecture.text_module)(**self.plain_inputs(ids)).logits[0].float().cpu()

    def plain_inputs(self, ids: Tensor) -> dict[str, Tensor]:
        """What a stock forward pass needs for unpadded tokens."""
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **self.without_pictures(ids)}
        return inputs | ({"decoder_input_ids": ids} if self.architecture.kind == "encoder-decoder" else {})

    def without_pictures(self, tokens: Tensor) -> dict[str, Tensor]:
        """IDEFICS insists on a picture, so it gets a blank one at which no token looks."""
        if (config := self.module.config).model_type != "idefics":
            return {}
        blank = tokens.new_zeros(len(tokens), 1, 1, config.vision_config.embed_dim, dtype=self.dtype)
        name = "perceiver_embeddings" if config.use_resampler else "image_encoder_embeddings"
        return {name: blank, "image_attention_mask": tokens.new_zeros(*tokens.shape, 1)}

    def run_with_cache(self, texts: str | Iterable[str], names: Names = None) -> Cache:
        """The activations for these texts, with whatever edit is applied.

        Args:
            names: Hook points, as in `blocks.4.attn.hook_z`; or without the block, for every layer; or a function that
                takes a name. By default all but `attn.hook_pattern`.
        """
        return run_with_cache(self, texts, names)

    @contextmanager
    def hooked(self, hooks: Hooks, *, linked: bool = False) -> Iterator[None]:
        """Runs each hook at its point, in the runner's passes and in the user's own, until the block ends.

        Args:
            linked: Whether a hook acts on what another has seen.
        """
        watcher, listed = CallWatcher(), list(hooks.items() if isinstance(hooks, Mapping) else hooks)
        with ExitStack() as stack:
            is_on = stack.enter_context(switch(lambda: self.hooked(listed, linked=linked)))
            if linked:
                stack.enter_context(linking(is_on))
            stack.enter_context(self.text_module.register_forward_pre_hook(watcher.before_forward, with_kwargs=True))
            stack.enter_context(self.text_module.register_forward_hook(watcher.after_forward, always_call=True))
            if hasattr(self.text_module, "generate"):
                stack.enter_context(
                    shadowed(self.text_module, "generate", watcher.around_generate(self.text_module.generate))
                )
            for name, hook in listed:
                stack.enter_context(self._attach(name, self._adapt(name, hook, watcher, is_on)))
            yield

    def _adapt(
        self, name: str, hook: Hook, watcher: CallWatcher, is_on: Callable[[], bool]
    ) -> Callable[[Tensor], Tensor]:
        heads = (self.architecture.n_heads,) if name.endswith(Z) else ()

        def run(activation: Tensor) -> Tensor:
            if not is_on():
                return activation
            layout = current_layout() or watcher.layout(activation)
            if layout.position.device != activation.device:
                layout = layout.map(lambda values: values.to(activation.device))
            # By the layout's shape, since OPT's MLP sees a flat list of tokens.
            changed = hook(activation.reshape(*layout.position.shape, *heads, -1), layout)
            return activation if changed is None else changed.to(activation.dtype).reshape(activation.shape)

        return run

    def _attach(self, name: str, change: Callable[[Tensor], Tensor]) -> Any:
        def on_first(values: Any) -> Any:
            return (change(values[0]), *values[1:]) if isinstance(values, tuple) else change(values)

        module, site = self.module_at(name), self.site(name)
        # A TransformerBridge caches at hook points of its own, which should get the changed value.
        lens_point = self.module.get_submodule(site.path)._modules.get("hook_in" if site.is_input else "hook_out")
        if lens_point is not None:
            return lens_point.register_forward_pre_hook(lambda _, inputs: on_first(inputs))
        if site.is_input:
            return module.register_forward_pre_hook(lambda _, inputs: on_first(inputs))
        return module.register_forward_hook(lambda _, inputs, output: on_first(output))
