"""Times greedy generation with a cache in transformers: python torch_generate.py [small|llama|135M]...

The twin of BenchmarkGreedy in testing/serving: 96 tokens after a prompt of 32.
"""

import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

PROMPT, MADE, REPEATS = 32, 96, 3
FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SIZES = {"small": (8000, 256, 768, 4, 4, 2), "llama": (32000, 512, 1536, 2, 8, 4), "135M": (49152, 576, 1536, 30, 9, 3)}


def seconds(model: LlamaForCausalLM) -> float:
    prompt = torch.ones(1, PROMPT, dtype=torch.long)
    start = time.perf_counter()
    with torch.inference_mode():
        model.generate(prompt, min_new_tokens=MADE, max_new_tokens=MADE, do_sample=False, pad_token_id=0)
    return time.perf_counter() - start


def main() -> None:
    for name in sys.argv[1:] or SIZES:
        model = LlamaForCausalLM(LlamaConfig(**dict(zip(FIELDS, SIZES[name])), tie_word_embeddings=True)).eval()
        seconds(model)
        print(f"{name}: {MADE * REPEATS / sum(seconds(model) for _ in range(REPEATS)):.1f} tokens/s")


if __name__ == "__main__":
    main()
