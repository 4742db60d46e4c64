"""From a name, a folder or a loaded object to a `Model`."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import StringConstraints, model_validator
lazy import torch
lazy import transformers
lazy from safetensors import SafetensorError

from untilt import processes
from untilt.errors import InputError, first_line
from untilt.settings import Settings

from .architecture import describe
from .classifier import Classifier, ClassifierSpec, modality_of
from .editable import Editable
from .model import Model, ModelSpec

AnySpec = ModelSpec | ClassifierSpec


class Checkpoint(Settings):
    """A model on the Hugging Face hub or in a folder."""

    name: str
    """A hub name or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is float32 on a CPU and the checkpoint's own type on an accelerator."""
    device: Annotated[str, StringConstraints(pattern=r"^(auto|cpu|mps|(cuda|xpu)(:\d+)?)$")] = "auto"
    """`auto` takes an accelerator if there is one. Also `cpu`, `cuda`, `cuda:1`, `mps` or `xpu`."""
    device_map: Literal["auto", "balanced", "sequential"] | dict[str, str | int] | None = None
    """As in transformers: spreads a large model over the accelerators, the CPU and the disk."""
    max_memory: dict[str | int, str] | None = None
    """For `device_map`, as in `{0: 20GiB, cpu: 60GiB}`."""

    @model_validator(mode="after")
    def _one_way_to_place(self) -> Self:
        if self.device_map and self.device != "auto":
            raise ValueError("give `device` or `device_map`, not both.")
        if self.max_memory and not self.device_map:
            raise ValueError("`max_memory` needs `device_map: auto`.")
        return self

    def config(self, trust_remote_code: bool = False) -> Any:
        with self._explained():
            return transformers.AutoConfig.from_pretrained(
                self.name, revision=self.revision, trust_remote_code=trust_remote_code
            )

    def placed(self, trust_remote_code: bool = False) -> tuple[torch.device, torch.dtype]:
        """Where and as what the weights would load."""
        device = self._device()
        stored = device.type != "cpu" and self.config(trust_remote_code).dtype
        return device, (stored or torch.float32) if self.dtype == "auto" else getattr(torch, self.dtype)

    def spec(self, trust_remote_code: bool = False) -> AnySpec:
        """Reads the config, and leaves the weights where they are."""
        options = {"revision": self.revision, "trust_remote_code": trust_remote_code}
        config = self.config(trust_remote_code)
        self._device()
        self._check_gives_answers(config)
        return _spec(self.name, _class_name(config), config, partial(_processor, self.name, config, options))

    def load(self, trust_remote_code: bool = False, spec: AnySpec | None = None) -> Any:
        spec = spec or self.spec(trust_remote_code)
        device = self._device()
        dtype = "float32" if self.dtype == "auto" and device.type == "cpu" else self.dtype
        loader = getattr(transformers, spec.class_name, transformers.AutoModelForCausalLM)
        with self._explained(), quiet_transformers():
            module, loading = loader.from_pretrained(
                self.name,
                revision=self.revision,
                dtype=dtype,
                **self._placement(device),
                trust_remote_code=trust_remote_code,
                output_loading_info=True,
            )
        if missing := sorted(loading["missing_keys"]):
            raise InputError(f"The model '{self.name}' lacks {len(missing)} of its weights, such as {missing[0]}.")
        return _with_weights(spec, module)

    def _check_gives_answers(self, config: Any) -> None:
        """sentence-transformers saves an ordinary config, and lists its pooling in a file of its own."""
        if modality_of(_class_name(config)):
            return
        with suppress(OSError):
            listed = transformers.utils.cached_file(self.name, "modules.json", revision=self.revision)
            if listed and b"Pooling" in Path(listed).read_bytes():
                raise InputError(
                    f"{self.name} is a sentence-embedding model: it gives vectors, and no answer or score. "
                    "untilt takes language models, classifiers and cross-encoder rerankers."
                )

    def _placement(self, device: torch.device) -> dict[str, Any]:
        if not self.device_map:
            return {"device_map": None if device.type == "cpu" else device}
        limits = {int(key) if str(key).isdigit() else key: size for key, size in (self.max_memory or {}).items()}
        offload = tempfile.mkdtemp(prefix="untilt-offload-")
        atexit.register(shutil.rmtree, offload, ignore_errors=True)
        return {"device_map": self.device_map, "max_memory": limits or None, "offload_folder": offload}

    def where_possible(self) -> Self:
        """As it was placed for a run, unless this machine lacks those devices."""
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        kind, count = (accelerator.type, torch.accelerator.device_count()) if accelerator else ("cpu", 0)
        present = {"auto", "cpu", "disk", kind, *(name for at in range(count) for name in (str(at), f"{kind}:{at}"))}
        mapped = self.device_map.values() if isinstance(self.device_map, dict) else ()
        if {*map(str, [self.device, *(self.max_memory or ()), *mapped])} <= present:
            return self
        return self.model_copy(
            update={"device": "cpu" if self.device_map else "auto", "device_map": None, "max_memory": None}
        )

    def _device(self) -> torch.device:
        if processes.count() > 1:
            if self.device_map or self.device not in ("auto", processes.state().device.type):
                raise InputError(
                    "With several processes, each takes its own device. Leave `device` and `device_map` out."
                )
            return processes.state().device
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if self.device == "auto":
            return accelerator or torch.device("cpu")
        device = torch.device(self.device)
        present = (
            accelerator and accelerator.type == device.type and (device.index or 0) < torch.accelerator.device_count()
        )
        if device.type != "cpu" and not present:
            raise InputError(f"This machine has no device '{self.device}'. Leave `device` out to use what it has.")
        return device

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            if Path(self.name).is_dir() or not isinstance(error, OSError):
                raise InputError(f"Cannot load the model '{self.name}': {first_line(error)}") from error
            raise InputError(
                f"Cannot load the model '{self.name}': it is not a folder, and the Hugging Face hub did not give it. "
                f"Check the name, the connection and your access. ({first_line(error):.160})"
            ) from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides its bars for reading and writing weights and its table of unused ones. Downloads keep their bars."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    earlier = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(earlier)


def load(model: Any, tokenizer: Any = None, *, trust_remote_code: bool = False, **options: Any) -> Any:
    """Opens a language model as a `Model`, or a classifier as a `Classifier`.

    Args:
        model: A hub name, a folder, or a loaded model, which is used as it is. That may come from transformers, PEFT,
            nnsight or TransformerLens, or be any PyTorch classifier.
        tokenizer: A tokenizer or processor. By default, the one saved with the model.
        trust_remote_code: Whether code that comes with the model may run.
        options: `revision`, `dtype`, `device`, `device_map` and `max_memory`, as in a recipe, for a named model.
    """
    if isinstance(model, str | os.PathLike):
        spelt = {
            key: value if isinstance(value, dict) else str(value).removeprefix("torch.")
            for key, value in options.items()
            if value is not None
        }
        checkpoint = Checkpoint.parse({"name": os.fspath(model), **spelt})
        spec = checkpoint.spec(trust_remote_code)
        if tokenizer is not None:
            spec.find_processor = lambda: tokenizer
        return checkpoint.load(trust_remote_code, spec)
    if options:
        raise InputError(f"A loaded model is used as it is, so '{next(iter(options))}' cannot be set here.")
    if isinstance(model, Editable):
        return model
    model, tokenizer = _unwrapped(model, tokenizer)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"Expected a model's name or a PyTorch module, not a {type(model).__name__}.")
    class_name = type(model).__name__
    if not hasattr(model, "save_pretrained"):
        return Classifier(ClassifierSpec(class_name, class_name), model)

    name = str(model.name_or_path)

    def find_processor() -> Any:
        if tokenizer is not None:
            return tokenizer
        return _processor(name, model.config, {"trust_remote_code": trust_remote_code})

    return _with_weights(_spec(name or class_name, class_name, model.config, find_processor), model)


def _unwrapped(model: Any, tokenizer: Any) -> tuple[Any, Any]:
    """The transformers model inside another library's. Hooks on it hold in that library's calls too."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if "nnsight" in libraries:
        if hasattr(type(model), "dispatch"):  # until then its weights are not loaded
            model.dispatch()
        return _unwrapped(model._module, tokenizer or vars(model).get("tokenizer"))
    if "transformer_lens" in libraries:
        return model.original_model, tokenizer or model.tokenizer
    return model.get_base_model() if "peft" in libraries else model, tokenizer


def _spec(name: str, class_name: str, config: Any, find_processor: Callable[[], Any]) -> AnySpec:
    if modality_of(class_name):
        return ClassifierSpec(name, class_name, config, find_processor)
    with quiet_transformers():  # importing TransformerLens would silence it for good
        return ModelSpec(name, describe(config, class_name), find_processor)


def _with_weights(spec: AnySpec, module: Any) -> Editable:
    return Model(spec, module) if isinstance(spec, ModelSpec) else Classifier(spec, module)


def _class_name(config: Any) -> str:
    """The class for a checkpoint, which may have been saved from a class with other heads."""
    names = transformers.models.auto.modeling_auto
    tables = (
        names.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        names.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        names.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        names.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    )
    fitting = [table[config.model_type] for table in tables if config.model_type in table]
    saved = config.architectures or [config.model_type]
    return saved[0] if saved[0] in fitting or modality_of(saved[0]) or not fitting else fitting[0]


def saved_processor(folder: Path, config: Any) -> Any:
    """None if the folder has none."""
    with suppress(InputError):
        return _processor(str(folder), config, {"trust_remote_code": False})
    return None


def _processor(name: str, config: Any, options: dict[str, Any]) -> Any:
    text_only = not hasattr(config, "vision_config") and hasattr(config.get_text_config(), "vocab_size")
    # mistral-common's own tokenizer is preferred where it is installed, and has no chat template.
    options = options | ({"mistral_format": False} if find_spec("mistral_common") else {})
    try:
        with suppress(ImportError):  # Qwen-VL's processor needs torchvision, and text does not
            if not text_only:
                return transformers.AutoProcessor.from_pretrained(name, **options)
        return transformers.AutoTokenizer.from_pretrained(name, **options)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(
            f"Cannot load a tokenizer for '{name}': {first_line(error):.160} "
            "Save one beside the model, or pass it: untilt.load(model, tokenizer)."
        ) from error
