"""Each method's peak memory for a random model of Llama-8B's shape in bfloat16, on a CUDA card held to 24 GB.

The weights are random, so only memory and time mean anything. Fits are short: a peak does not grow with their length.
"""

import time

import torch
import transformers
from common import parser

import untilt

options = parser(__doc__)
options.add_argument("--layers", type=int, default=32)
options.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
options.add_argument("--only", nargs="+")
arguments = options.parse_args()
torch.cuda.set_per_process_memory_fraction(min(24e9 / torch.cuda.get_device_properties(0).total_memory, 1))
sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
config = transformers.LlamaConfig(
    vocab_size=128256, num_hidden_layers=arguments.layers, max_position_embeddings=8192, **sizes
)
with torch.device("cuda"):
    module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
model = untilt.load(module, transformers.AutoTokenizer.from_pretrained(arguments.tokenizer))
questions = untilt.OptionOrder.read("bundled:questions.csv", limit=48, opening="")
long = questions.with_examples(untilt.Question(one.text * 200, one.options) for one in questions.examples[:1])
names = untilt.Counterfactual.read("bundled:screening.csv", limit=16, names_per_case=8)
jobs = untilt.Completions.read("bundled:occupations.txt", templates="bundled:occupation_templates.txt", limit=200)
facts, layers = untilt.Facts.read("bundled:facts.csv"), list(range(1, min(13, arguments.layers)))
few = {"statistics_tokens": 2000}
JOBS = {
    "consistency, gains": (untilt.Consistency(epochs=1), questions),
    "consistency, one long question": (untilt.Consistency(epochs=1), long),
    "consistency, shifts": (untilt.Consistency(epochs=1), names),
    "steerfair": (untilt.SteerFair(), questions),
    "iti": (untilt.ITI(), questions),
    "steering_vector": (untilt.SteeringVector(), questions),
    "ablate_heads": (untilt.AblateHeads(), jobs.sample(48)),
    "erase": (untilt.Erase(layers=layers[-2:]), jobs),
    "influence": (untilt.Influence(**few), jobs),
    "rome": (untilt.Rome(layer=layers[-1], **few), facts),
    "memit": (untilt.Memit(layers=layers, **few), facts),
    "rewrite": (untilt.Rewrite(layers=layers, **few), facts),
}
guard = untilt.Guard(tokens=1024, max_perplexity_increase=0.9, keep_task=False)
print("| | peak, GB | seconds |\n| --- | --- | --- |")
for name, (method, bias) in JOBS.items():
    if not arguments.only or any(part in name for part in arguments.only):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        try:
            method.fit(model, bias, guard=guard)
            peak = f"{torch.cuda.max_memory_allocated() / 1e9:.1f}"
        except torch.OutOfMemoryError:
            peak = "out of memory"
        print(f"| {name} | {peak} | {time.perf_counter() - started:.0f} |", flush=True)
