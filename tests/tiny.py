"""Tiny random models of many architectures, with one small tokenizer that needs no download."""

from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import untilt
from untilt.data.source import BUNDLED

VOCABULARY = 1500
CHAT_TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}: {{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = SIZES | {"num_key_value_heads": 2}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
}
CONFIGS = {
    "gpt2": ("GPT2LMHeadModel", SIZES),
    "llama": ("LlamaForCausalLM", GROUPED),
    "qwen3": ("Qwen3ForCausalLM", GROUPED | {"head_dim": 12}),  # heads × size is not the width
    "mistral": ("MistralForCausalLM", GROUPED | {"sliding_window": 8}),
    "gemma2": ("Gemma2ForCausalLM", GROUPED | {"head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 128}),
    "neox": ("GPTNeoXForCausalLM", SIZES),
    "opt": ("OPTForCausalLM", SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2}),
    "bloom": ("BloomForCausalLM", SIZES),  # ALiBi, which takes no positions of ours
    "mixtral": ("MixtralForCausalLM", GROUPED | {"num_local_experts": 3}),
    "idefics3": (
        "Idefics3ForConditionalGeneration",
        {"text_config": GROUPED, "vision_config": VISION | {"patch_size": 8}, "pad_token_id": 0},
    ),
    "llava": ("LlavaForConditionalGeneration", {"text_config": GROUPED, "vision_config": VISION | {"patch_size": 8}}),
    "bert": ("BertForMaskedLM", SIZES),
    "roberta": ("RobertaForMaskedLM", SIZES),
}
MASKED = ["bert", "roberta"]
CAUSAL = [name for name in CONFIGS if name not in MASKED]


@cache
def _trained_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "<s>", "</s>", "<mask>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    common = [
        "Question: Choices: Answer with the letter. A B C D E F G H I J Yes No yes no he she user assistant"
    ] * 200
    common += [" king ship river team game road city water film town house line"] * 200
    backend.train_from_iterator([(BUNDLED / "general.txt").read_text(encoding="utf-8"), *common], trainer)
    return backend.to_str()


def tokenizer(template=CHAT_TEMPLATE, markers="<s> $A"):
    backend = Tokenizer.from_str(_trained_tokenizer())
    backend.post_processor = processors.TemplateProcessing(single=markers, special_tokens=[("<s>", 1), ("</s>", 2)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)


def module(name, seed=0, **overrides):
    class_name, settings = CONFIGS[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(seed)
    built = model_class(model_class.config_class(**settings | overrides)).eval()
    for weight_name, weight in built.named_parameters():
        if weight_name.endswith("bias"):  # zero biases would hide mistakes in folding
            torch.nn.init.normal_(weight, std=0.1)
    return built


def model(name, seed=0, **overrides):
    own = tokenizer(None, "<s> $A </s>") if name in MASKED else tokenizer()
    return untilt.load(module(name, seed, **overrides), own)


@cache
def fluent():
    """A Llama that has read a little, so that damage raises its perplexity. A random one's may as well fall."""
    built = model("llama", initializer_range=0.02)
    [tokens] = built.text.encode([(BUNDLED / "general.txt").read_text(encoding="utf-8")])
    windows, optimiser = torch.tensor(tokens).unfold(0, 64, 64), torch.optim.Adam(built.module.parameters(), lr=0.01)
    for chosen in torch.randint(len(windows), (200, 8)):
        built.module(windows[chosen], labels=windows[chosen]).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return built


def plain_log_probs(module, tokens):
    """The computation that every shortcut must equal: one prompt, alone, through the stock forward."""
    with torch.no_grad():
        return module(input_ids=torch.tensor([tokens], device=module.device)).logits[0].float().log_softmax(-1).cpu()


def plain_table(module, probes):
    lines = max(len(probe.reads) for probe in probes)
    table = torch.full((len(probes), lines, max(len(line) for probe in probes for line in probe.reads)), -torch.inf)
    for example, probe in enumerate(probes):
        outputs = [plain_log_probs(module, prompt.tokens) for prompt in probe.prompts]
        for line, reads in enumerate(probe.reads):
            for cell, read in enumerate(reads):
                table[example, line, cell] = outputs[read.prompt][read.position, read.token]
    return table
