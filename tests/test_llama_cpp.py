"""Real llama.cpp serves our adapter and our control vector as untilt runs them."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import gguf
import pytest
import torch

import untilt

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server on the PATH")
NAME, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "The Eiffel Tower stands in the city of"


@pytest.fixture(scope="module")
def model():
    return untilt.load(NAME, dtype="float32")


@pytest.fixture(scope="module")
def base(model, tmp_path_factory):
    file, config = tmp_path_factory.mktemp("gguf") / "base.gguf", model.module.config
    writer, names = (
        gguf.GGUFWriter(file, "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers),
    )
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(512)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(model.tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges([*map(" ".join, json.loads(model.tokenizer.backend_tokenizer.to_str())["model"]["merges"])])
    writer.add_eos_token_id(config.eos_token_id)
    for name, weight in model.module.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbours, and not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().cpu().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@contextmanager
def served(*options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def complete(tokens):
        body = json.dumps({"prompt": tokens, "n_predict": 3, "temperature": 0, "n_probs": 10}).encode()
        for _ in range(300):
            with (
                suppress(OSError),
                build_opener(ProxyHandler({})).open(Request(f"http://127.0.0.1:{port}/completion", body)) as reply,
            ):
                return json.load(reply)
            assert server.poll() is None
            time.sleep(0.2)
        raise TimeoutError

    with subprocess.Popen(
        ["llama-server", "--port", str(port), "--threads", "1", "--ctx-size", "256", *options]
    ) as server:
        try:
            yield complete
        finally:
            server.kill()


def same_next_tokens(model, edit, *options):
    """Gives what llama.cpp wrote."""
    [tokens] = model.text.encode([PROMPT])
    with served(*options) as complete:
        reply = complete(tokens)
    theirs = {one["id"]: one["logprob"] for one in reply["completion_probabilities"][0]["top_logprobs"]}

    def distance():
        logs = model.module(torch.tensor([tokens], device=model.device)).logits[0, -1].log_softmax(-1).cpu()
        return (logs[[*theirs]] - torch.tensor([*theirs.values()])).abs().max()

    with edit.applied(model):
        assert distance() < 0.05
    assert distance() > 0.5
    return reply["content"]


def test_an_adapter_writes_the_new_fact(model, base, tmp_path):
    fact = untilt.Facts([{"prompt": PROMPT, "subject": "Eiffel Tower", "target": "Rome"}], chat=False)
    edit = untilt.Rome(layer=10, statistics_tokens=600, prefixes=1, decay=0.1).fit(model, fact, guard=None)
    edit.export(model, tmp_path / "out", format="gguf")
    assert same_next_tokens(model, edit, "--model", base, "--lora", tmp_path / "out/adapter.gguf").startswith(" Rome")


def test_a_control_vector_steers_alike(model, base, tmp_path):
    point = "blocks.15.hook_resid_post"
    warm, cold = model.run_with_cache(["It is very hot", "It is very cold"], point)[point][:, -1]
    edit = untilt.Edit.of(model, [untilt.Affine(point, torch.ones_like(warm), 2 * (warm - cold))])
    edit.export(model, tmp_path / "out", format="gguf")
    assert same_next_tokens(model, edit, "--model", base, "--control-vector", tmp_path / "out/control-vector.gguf")
