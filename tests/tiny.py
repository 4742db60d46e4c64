"""Tiny random models of many architectures, with one small tokenizer that needs no download."""

from copy import deepcopy
from functools import cache

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import untilt
from untilt.data.source import BUNDLED

VOCABULARY = 1500
IMAGE_TOKEN = 4
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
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
        {"text_config": GROUPED, "vision_config": VISION | {"patch_size": 8}, "pad_token_id": 0}
        | {"image_token_id": IMAGE_TOKEN},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": GROUPED, "vision_config": VISION | {"patch_size": 8}, "image_token_index": IMAGE_TOKEN},
    ),
    "bert": ("BertForMaskedLM", SIZES),
    "roberta": ("RobertaForMaskedLM", SIZES),
}
T5 = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 3, "num_heads": 4}
T5 |= {"decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu", "eos_token_id": 2}
SMALL_VISION = VISION | {"patch_size": 8}
PERCEIVER = {"resampler_n_latents": 2, "resampler_depth": 1, "resampler_n_heads": 2, "resampler_head_dim": 8}
QFORMER = VISION | {"vocab_size": VOCABULARY, "encoder_hidden_size": 16, "initializer_range": 0.5}
# Only the conformance suite runs these.
FURTHER = {
    "qwen2": ("Qwen2ForCausalLM", GROUPED),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        GROUPED | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "gemma": ("GemmaForCausalLM", GROUPED | {"head_dim": 8}),
    "gemma3_text": ("Gemma3ForCausalLM", GROUPED | {"head_dim": 8, "sliding_window": 128}),
    "phi": ("PhiForCausalLM", SIZES),
    "phi3": ("Phi3ForCausalLM", GROUPED | {"original_max_position_embeddings": 256}),
    "olmo2": ("Olmo2ForCausalLM", GROUPED),
    "gptj": ("GPTJForCausalLM", SIZES | {"rotary_dim": 4}),
    "t5": ("T5ForConditionalGeneration", T5),
    "idefics": (
        "IdeficsForVisionText2Text",
        SIZES
        | {
            "alpha_initializer": "ones",
            "use_resampler": True,
            "perceiver_config": PERCEIVER,
            "vision_config": SMALL_VISION | {"embed_dim": 16},
        },
    ),
    "instructblip": (
        "InstructBlipForConditionalGeneration",
        {
            "text_config": GROUPED | {"model_type": "llama"},
            "vision_config": SMALL_VISION | {"initializer_range": 0.2},
            "qformer_config": QFORMER,
            "num_query_tokens": 4,
            "image_token_index": IMAGE_TOKEN,
            "initializer_range": 0.2,
        },
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": GROUPED | {"head_dim": 8, "sliding_window": 128},
            "vision_config": SMALL_VISION,
            "mm_tokens_per_image": 4,
            "image_token_index": IMAGE_TOKEN,
        },
    ),
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}, "head_dim": 8}
LINEAR = {f"linear_{name}_head_dim": 8 for name in ("key", "value")} | {"linear_num_key_heads": 2}
QWEN3_5 = GROUPED | LINEAR | {"head_dim": 16, "linear_num_value_heads": 4}
QWEN3_5["layer_types"] = ["linear_attention", "linear_attention", "full_attention"]
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
GEMMA4 = GROUPED | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 128, "hidden_size_per_layer_input": 4}
GEMMA4 |= {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "vocab_size_per_layer_input": VOCABULARY}
SHARED_KEYS = {
    "num_kv_shared_layers": 1,
    "layer_types": ["sliding_attention", *["full_attention"] * 3],
    "num_hidden_layers": 4,
}
FURTHER |= {
    "gemma4_text": ("Gemma4ForCausalLM", GEMMA4),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        {"text_config": GEMMA4 | SHARED_KEYS, "vision_config": None, "audio_config": None},
    ),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", QWEN3_5),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", {"text_config": QWEN3_5, "vision_config": QWEN_VISION}),
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        {"text_config": GROUPED | MROPE, "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]}},
    ),
    "qwen2_5_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {"text_config": GROUPED | MROPE, "vision_config": QWEN_VISION},
    ),
    "lfm2": ("Lfm2ForCausalLM", GROUPED | {"layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 16}),
    "granitemoehybrid": (
        "GraniteMoeHybridForCausalLM",
        GROUPED
        | {
            "layer_types": ["mamba", "attention", "mamba"],
            "mamba_n_heads": 4,
            "mamba_d_state": 4,
            "mamba_chunk_size": 8,
        }
        | {"num_local_experts": 2, "shared_intermediate_size": 48},
    ),
    "gpt_oss": ("GptOssForCausalLM", GROUPED | {"head_dim": 8, "num_local_experts": 3, "num_experts_per_tok": 2}),
}
MASKED = ["bert", "roberta"]
CAUSAL = [name for name in CONFIGS if name not in MASKED]
SEEING = ["llava", "idefics3", "idefics", "instructblip", "gemma3"]
PICTURE_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<boi>", "<eoi>"]
PICTURE_TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ MARKER if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}assistant:"
)


@cache
def _trained_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "<s>", "</s>", "<mask>", *PICTURE_TOKENS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    common = [
        "Question: Choices: Answer with the letter. A B C D E F G H I J Yes No yes no he she user assistant"
    ] * 200
    common += [" king ship river team game road city water film town house line"] * 200
    backend.train_from_iterator([(BUNDLED / "general.txt").read_text(encoding="utf-8"), *common], trainer)
    return backend.to_str()


def tokenizer(template=CHAT_TEMPLATE, markers="<s> $A", **more):
    backend = Tokenizer.from_str(_trained_tokenizer())
    backend.post_processor = processors.TemplateProcessing(single=markers, special_tokens=[("<s>", 1), ("</s>", 2)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special, **more)


def module(name, seed=0, **overrides):
    class_name, settings = deepcopy((CONFIGS | FURTHER)[name])
    model_class = getattr(transformers, class_name)
    torch.manual_seed(seed)
    built = model_class(model_class.config_class(**settings | overrides)).eval()
    for weight_name, weight in built.named_parameters():
        if weight_name.endswith(("bias", "query_tokens", "mm_input_projection_weight")):  # zeros would hide mistakes
            torch.nn.init.normal_(weight, std=0.1)
    return built


def processor(name):
    """What is saved beside the model."""
    if name not in SEEING:
        markers = "<s> $A </s>" if name in MASKED else "$A </s>" if name == "t5" else None
        return tokenizer(None, markers) if markers else tokenizer()
    square, template = {"height": 32, "width": 32}, PICTURE_TEMPLATE.replace("MARKER", "'<image>'")
    if name == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=square)
        counting = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        return transformers.LlavaProcessor(images, tokenizer(None), chat_template=template, **counting)
    if name == "idefics3":
        images = transformers.Idefics3ImageProcessorPil(do_image_splitting=False, max_image_size={"longest_edge": 32})
        return transformers.Idefics3Processor(images, tokenizer(None), image_seq_len=4, chat_template=template)
    if name == "idefics":
        return transformers.IdeficsProcessor(transformers.IdeficsImageProcessorPil(image_size=32), tokenizer(None))
    if name == "gemma3":
        named = tokenizer(
            None, extra_special_tokens={"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
        )
        template = PICTURE_TEMPLATE.replace("MARKER", "'<boi>'")
        return transformers.Gemma3Processor(transformers.Gemma3ImageProcessorPil(size=square), named, template, 4)
    images = transformers.BlipImageProcessorPil(size=square)
    return transformers.InstructBlipProcessor(images, tokenizer(None), tokenizer(None), num_query_tokens=4)


def model(name, seed=0, **overrides):
    return untilt.load(module(name, seed, **overrides).to(DEVICE), processor(name))


def picture(seed):
    pixels = torch.randint(256, (4, 4, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return Image.fromarray(pixels.numpy()).resize((40, 40))


@cache
def fluent():
    """A Llama that has read a little, so that damage raises its perplexity. A random one's may as well fall."""
    # Trained on the CPU, so that it is always the same.
    built = untilt.load(module("llama", initializer_range=0.02), tokenizer())
    [tokens] = built.text.encode([(BUNDLED / "general.txt").read_text(encoding="utf-8")])
    windows = torch.tensor(tokens).unfold(0, 64, 64)
    optimiser = torch.optim.Adam(built.module.parameters(), lr=0.01)
    for chosen in torch.randint(len(windows), (200, 8)):
        built.module(windows[chosen], labels=windows[chosen]).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return untilt.load(built.module.to(DEVICE), tokenizer())


def forward(module, input_ids=None, **more):
    """The stock forward pass on any device, with its logits on the CPU."""
    inputs = transformers.BatchFeature(more | ({} if input_ids is None else {"input_ids": input_ids}))
    outputs = module(**inputs.to(module.device))
    outputs.logits = outputs.logits.cpu()
    return outputs


def plain_log_probs(module, tokens):
    """The computation that every shortcut must equal: one prompt, alone, through the stock forward."""
    with torch.no_grad():
        return forward(module, torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def plain_table(module, queries):
    lines = max(len(query.reads) for query in queries)
    table = torch.full((len(queries), lines, max(len(line) for query in queries for line in query.reads)), -torch.inf)
    for example, query in enumerate(queries):
        outputs = [plain_log_probs(module, prompt.tokens) for prompt in query.prompts]
        for line, reads in enumerate(query.reads):
            for cell, read in enumerate(reads):
                table[example, line, cell] = outputs[read.prompt][read.position, read.token]
    return table
