"""Where things are in a Hugging Face model, read from TransformerLens's map with the config alone."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

lazy import torch
lazy import transformers
lazy from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES
lazy from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_config_from_hf

from untilt.errors import InputError, suggest

from .mixers import is_uniform, mixers_and_widths

Z = "attn.hook_z"
ATTN_OUT = "hook_attn_out"
MLP_POST = "mlp.hook_post"
MLP_OUT = "hook_mlp_out"
RESID_PRE = "hook_resid_pre"
RESID_POST = "hook_resid_post"
EMBED = "hook_embed"


def point(layer: int, site: str) -> str:
    """A hook point's TransformerLens name, such as `blocks.4.attn.hook_z`."""
    return f"blocks.{layer}.{site}"


class Site(NamedTuple):
    """A hook point is the input or the output of one module."""

    path: str
    is_input: bool


class Memory(NamedTuple):
    input: str
    output: str
    noun: str


@dataclass(frozen=True)
class Architecture:
    name: str
    kind: Literal["causal", "masked", "encoder-decoder"]
    """The hook points of the last are those of its encoder."""
    n_layers: int
    n_heads: int
    context: int
    """The most tokens that one prompt may have."""
    window: int
    """The longest prompt whose every token every layer can see. Zero where the state is not just keys and values."""
    blocks: str
    unembed: str
    embed: str
    block_sites: dict[str, Site]
    projections: dict[str, str]
    """Within a block, the matrices of `q`, `k` and `v`, or the one of `qkv`."""
    text_module: str = ""
    """The module that takes text alone, if the model itself will not."""
    mixers: dict[int, str] = field(default_factory=dict)
    """In a hybrid, the output matrix of each layer without attention. Equal slices of its input count as heads."""
    has_one_head_size: bool = True
    can_skip_layers: bool = True
    """False where a layer hands later ones more than the stream: T5's position bias, or Gemma 4's keys and values."""

    def site(self, name: str) -> Site:
        if name == EMBED:
            return Site(self.embed, is_input=False)
        parts = re.fullmatch(r"blocks\.(\d+)\.(.+)", name)
        if parts is None or parts[2] not in self.block_sites:
            known = [point(int(parts[1]) if parts else 0, site) for site in self.block_sites]
            raise InputError(f"{self.name} has no hook point '{name}'. {suggest(name, known)}")
        self.check_layer(int(parts[1]))
        inner = self.block_sites[parts[2]]
        if parts[2] in (Z, ATTN_OUT):
            inner = inner._replace(path=self.mixers.get(int(parts[1]), inner.path))
        return Site(_join(self.blocks, parts[1], inner.path), inner.is_input)

    def check_layer(self, layer: int) -> None:
        if not 0 <= layer < self.n_layers:
            raise InputError(f"Layer {layer} is out of range: this model has layers 0 to {self.n_layers - 1}.")

    def check_head(self, layer: int, head: int) -> None:
        if not (0 <= layer < self.n_layers and 0 <= head < self.n_heads):
            raise InputError(
                f"Head {layer}.{head} is out of range: this model has layers 0 to {self.n_layers - 1}, "
                f"each with heads 0 to {self.n_heads - 1}."
            )

    def check_kind(self, what: str, *kinds: str) -> None:
        if self.kind not in kinds:
            raise InputError(f"{what} needs a {' or '.join(kinds)} model, and {self.name} is {self.kind}.")

    def check_one_head_size(self, what: str) -> None:
        if not self.has_one_head_size:
            raise InputError(f"{what} needs heads of one size, and those of {self.name} differ. Use consistency.")

    def check_mlps(self, method: str) -> None:
        if MLP_POST not in self.block_sites:
            raise InputError(f"The method {method} edits an MLP's last matrix, and {self.name} has many in a layer.")

    @property
    def memory(self) -> Memory:
        """The matrix into which a layer takes new associations. A mixture of experts has only the attention's."""
        return (
            Memory(MLP_POST, MLP_OUT, "MLP")
            if MLP_POST in self.block_sites
            else Memory(Z, ATTN_OUT, "attention output")
        )

    def points(self, site: str) -> list[str]:
        return [point(layer, site) for layer in range(self.n_layers)]


def describe(config: Any, name: str) -> Architecture:
    """The architecture of the transformers class `name` under `config`."""
    if config.model_type == "instructblip":
        inner = describe(config.text_config, _language_class(config.text_config))
        paths = {part: f"language_model.{getattr(inner, part)}" for part in ("blocks", "unembed", "embed")}
        return replace(inner, name=name, window=0, text_module="language_model", **paths)  # type: ignore[arg-type]
    if config.model_type == "idefics":  # a Llama with layers of cross-attention between its own
        sizes = {key: getattr(config, key) for key in ("hidden_size", "num_hidden_layers", "num_attention_heads")}
        return replace(describe(transformers.LlamaConfig(**sizes), "LlamaForCausalLM"), name=name, window=0)
    refusal = InputError(f"The architecture {name} is not supported: untilt knows no attention heads in it.")
    try:
        sizes = build_bridge_config_from_hf(config, name, name, torch.float32)
        parts = _adapter(name)(sizes).component_mapping
        parts = {"blocks": parts.get("encoder_blocks"), **parts}
        sites = _block_sites(parts["blocks"].submodules)
        attention = parts["blocks"].submodules["attn"]
        own = ["qkv"] if "qkv" in attention.submodules else [one for one in "qkv" if one in attention.submodules]
        projections = {one: _join(attention.name, attention.submodules[one].name) for one in own}
        paths = {part: parts[part].name for part in ("blocks", "unembed", "embed")}
    except (ValueError, KeyError, AttributeError, ImportError) as error:
        raise refusal from error
    if config.is_encoder_decoder:
        if config.model_type not in ("t5", "mt5", "umt5"):  # others begin their replies in ways of their own
            raise InputError(
                f"The architecture {name} is not supported: of encoder-decoder models, untilt takes T5's kind."
            )
        paths["embed"] = "encoder.embed_tokens"
    text = config.get_text_config(decoder=True)
    # RoBERTa numbers its positions from just after the padding index.
    context = sizes.n_ctx - (text.pad_token_id + 1 if "roberta" in text.model_type else 0)
    mixers, widths = (
        ({}, ())
        if is_uniform(config)
        else mixers_and_widths(config, name, paths["blocks"], sites[Z].path, sizes.n_heads)
    )
    return Architecture(
        mixers=mixers,
        can_skip_layers=not (config.is_encoder_decoder or getattr(text, "num_kv_shared_layers", None)),
        has_one_head_size=len(set(widths)) < 2,
        name=name,
        kind="encoder-decoder" if config.is_encoder_decoder else "masked" if name.endswith("MaskedLM") else "causal",
        n_layers=sizes.n_layers,
        n_heads=sizes.n_heads,
        context=context,
        window=0 if mixers else _window(text, context),
        block_sites=sites,
        projections=projections,
        **paths,
    )


def _adapter(name: str) -> Any:
    """Only its map is read, so what it needs for pictures, such as torchvision, need not be there."""
    return type(name, (SUPPORTED_ARCHITECTURES[name],), {"required_libraries": []})


def _language_class(config: Any) -> str:
    names = transformers.models.auto.modeling_auto
    table = (
        names.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        if config.is_encoder_decoder
        else names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )
    return table[config.model_type]


def _block_sites(block: dict[str, Any]) -> dict[str, Site]:
    projection = _join(block["attn"].name, block["attn"].submodules["o"].name)
    sites = {
        RESID_PRE: Site("", is_input=True),
        Z: Site(projection, is_input=True),
        ATTN_OUT: Site(projection, is_input=False),
        RESID_POST: Site("", is_input=False),
    }
    mlp = block.get("mlp")
    if mlp is not None and "out" in mlp.submodules:
        last = _join(mlp.name, mlp.submodules["out"].name)
        sites |= {MLP_POST: Site(last, is_input=True), MLP_OUT: Site(last, is_input=False)}
    elif mlp is not None and mlp.name:  # a mixture of experts has no one last matrix
        sites[MLP_OUT] = Site(mlp.name, is_input=False)
    return sites


def _window(config: Any, context: int) -> int:
    layer_types = set(getattr(config, "layer_types", None) or ())
    if not layer_types <= {"full_attention", "sliding_attention"} or getattr(config, "num_kv_shared_layers", None):
        return 0
    return min(context, getattr(config, "sliding_window", None) or context)


def _join(*names: str | None) -> str:
    return ".".join(name for name in names if name)
