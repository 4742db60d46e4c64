"""SteerFair's fit and whole search on a LLaVA of the 13B shape, with random weights and pictures. It needs a GPU."""

import argparse
import time

import torch
import transformers
from PIL import Image

import untilt

options = argparse.ArgumentParser(description=__doc__)
options.add_argument("--tiny", action="store_true", help="a small shape and 12 questions, to try the script on a CPU")
tiny = options.parse_args().tiny
device = "cpu" if tiny else "cuda"
tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", chat_template=None)
tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
text = {"hidden_size": 5120, "intermediate_size": 13824, "num_hidden_layers": 40, "num_attention_heads": 40}
small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
config = transformers.LlavaConfig(
    vision_config=small | {"image_size": 336, "patch_size": 14} if tiny else None,  # None is CLIP ViT-L/14 at 336
    text_config=(small if tiny else text) | {"vocab_size": len(tokenizer), "max_position_embeddings": 4096},
    image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
)
with torch.device(device):
    module = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 336}, crop_size={"height": 336, "width": 336})
counting = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
model = untilt.load(module, transformers.LlavaProcessor(images, tokenizer, **counting))
asked = (untilt.OptionOrder.read("bundled:questions.csv").examples * 3)[: 12 if tiny else 1000]
pictured = [untilt.Question(one.text, one.options, image=Image.effect_noise((64, 64), 64)) for one in asked]
started = time.perf_counter()
edit = untilt.SteerFair(top_k=[10, 30, 50, 100, 200, 500]).fit(
    model, untilt.OptionOrder(pictured, chat=False), guard=None
)
print(f"{time.perf_counter() - started:.0f} s. {edit.steps[0]['summary']}")
