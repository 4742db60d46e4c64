"""Two simulated accelerators. Their tensors live on the CPU, and refuse to mix as those of two cards do.

Importing this makes them the process's accelerator for good, so it is run as a script, by `test_devices.py`.
"""

import os

import pytest
import tiny
import torch
from accelerate import dispatch_model
from test_conformance import ABLATION, FACT, GUARD, ORDER_METHODS, RANK_ONE, TEXT_METHODS, examples
from torch.testing import assert_close
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

import untilt

aten = torch.ops.aten
# CUDA takes the indices of these from the CPU.
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Placed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, device):
        shape = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        made = cls._make_wrapper_subclass(cls, values.shape, device=device, **shape)
        made.inner = values
        return made

    def tolist(self):
        return self.inner.tolist()

    def new_tensor(self, values, dtype=None):
        return torch.tensor(values, dtype=dtype or self.dtype, device=self.device)

    def __getitem__(self, index):
        return super().__getitem__(without_lists(index))

    def __setitem__(self, index, values):
        values = values if isinstance(values, torch.Tensor) else torch.tensor(values, dtype=self.dtype)
        super().__setitem__(without_lists(index), values)

    def __repr__(self):
        return f"{self.inner} on {self.device}"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return simulated(operation, args, kwargs or {})


def without_lists(index):
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(
        torch.tensor(part, dtype=None if part else torch.long) if isinstance(part, list | range) else part
        for part in parts
    )


def simulated(operation, args, kwargs):
    tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
    if operation.overloadpacket in INDEXING:
        indices = {id(index) for index in args[1] if index is not None and index.is_cpu}
        tensors = [args[0], *(one for one in tensors[1:] if id(one) not in indices)]
    devices = {
        one.device
        for one in (tensors[:1] if operation is aten.copy_.default else tensors)
        if one.dim() or not one.is_cpu
    }
    if len(devices) > 1:
        raise RuntimeError(f"{operation} got tensors on {sorted(map(str, devices))}")
    device = kwargs.get("device") or next(iter(devices), torch.device("cpu"))
    is_placed = device.type == "sim"
    plain, named = tree_map_only(Placed, lambda one: one.inner, (args, kwargs))
    if is_placed and kwargs.get("device"):
        named["device"], device = torch.device("cpu"), torch.device("sim", device.index or 0)
    result = operation(*plain, **named)
    if not is_placed:
        return result
    result = tree_map_only(torch.Tensor, lambda one: Placed(one, device), result)
    return (
        return_and_correct_aliasing(operation, args, kwargs, result)
        if tensors and isinstance(tensors[0], Placed)
        else result
    )


class Simulating(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return simulated(operation, args, kwargs or {})


class Backend(backend_registration._DummyBackendModule):
    def device_count(self):
        return 2

    def get_device_properties(self, device):
        return type("Properties", (), {"total_memory": 2e7})


def made_from_a_list(make):
    """These skip every mode, so they are made on the CPU and moved."""
    return lambda *args, device=None, **more: make(*args, **more).to(device) if device else make(*args, **more)


backend_registration._setup_privateuseone_for_python_backend("sim", Backend())
torch.accelerator.empty_cache = lambda: None  # there is no allocator
torch.autograd.grad = torch.autograd.set_multithreading_enabled(False)(torch.autograd.grad)  # nor a second queue
torch.tensor, torch.as_tensor = made_from_a_list(torch.tensor), made_from_a_list(torch.as_tensor)


def spread():
    """As `device_map` places it: the first layer on one device, and the rest on the other."""
    module = tiny.module("llama")
    places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
    places |= dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm", "lm_head"], 1)
    return untilt.load(dispatch_model(module, {part: f"sim:{at}" for part, at in places.items()}), tiny.tokenizer())


def jobs():
    questions, prompts = examples("llama")
    names = untilt.Counterfactual.read("bundled:screening.csv", limit=2, names_per_case=2, instruction=False)
    return [
        *((method, questions) for method in (*ORDER_METHODS, ABLATION)),
        *((method, prompts) for method in TEXT_METHODS),
        (untilt.SteerFair(alpha=[1, 2], top_k=[2, 4]), questions),
        (untilt.Consistency(epochs=1), names),
        (untilt.AblateHeads(top_k=1), prompts),
        (untilt.Influence(statistics_tokens=300), prompts),
        (untilt.Rewrite(layers=[0, 1], corrections=1, **RANK_ONE), FACT),
    ]


def results(model):
    for method, bias in jobs():
        with method.fit(model, bias, guard=GUARD).applied(model):
            yield method.method, untilt.measure(model, bias).table
    yield "locate", torch.tensor([*untilt.locate(model, examples("llama")[1], guard=GUARD).to_frame().effect])


if __name__ == "__main__":
    os.environ["UNTILT_CACHE_LIMIT"] = "0"
    expected = [*results(untilt.load(tiny.module("llama"), tiny.tokenizer()))]
    with Simulating():
        model = spread()
        assert len({weight.device for weight in model.module.parameters()}) == 2
        with pytest.raises(RuntimeError, match=r"sim:0.*sim:1"):
            model.module.lm_head.weight + model.module.get_input_embeddings().weight
        for number, (name, found) in enumerate(results(model)):
            assert_close(found, expected[number][1], atol=0.02, rtol=0, msg=lambda said, name=name: f"{name}: {said}")
            print(name)
