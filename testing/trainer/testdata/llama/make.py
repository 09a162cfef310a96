"""Writes two tiny Llama folders, and in expected.json what transformers makes of them. Run it in its folder."""

import gzip
import json
import shutil
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer
from transformers import LlamaConfig, LlamaForCausalLM

TOKENIZERS = json.load(gzip.open("../../../../internal/app/huggingface/testdata/tokenizers.json.gz"))
TEXT, PROMPT, LENGTH, RATE = Path("text.txt").read_text(), "Où est l'élève? The cat", 16, 0.5
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "max_position_embeddings": 64}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
MODELS = {
    "tied": {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 50.0, **LLAMA3},
    },
    "untied": {
        "num_attention_heads": 2,
        "attention_bias": True,
        "mlp_bias": True,
        "rms_norm_eps": 1e-2,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0},
    },
}


def write(name: str) -> Tokenizer:
    file = json.dumps(TOKENIZERS["llama3" if name == "tied" else "llama2"]["file"], ensure_ascii=False)
    tokenizer = Tokenizer.from_str(file)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=tokenizer.get_vocab_size() + 3, **SIZES, **MODELS[name]))
    for key, param in model.named_parameters():
        torch.nn.init.normal_(param, 1 if "norm" in key else 0, 0.3)
    shutil.rmtree(name, ignore_errors=True)
    if name == "tied":
        model.bfloat16().save_pretrained(name, max_shard_size="20KB")
    else:
        model.half().save_pretrained(name)
        config = json.loads(Path(name, "config.json").read_text())  # as version 4 spelled it
        del config["rope_parameters"], config["head_dim"], config["num_key_value_heads"]
        config |= {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
        Path(name, "config.json").write_text(json.dumps(config, indent=2))
    Path(name, "tokenizer.json").write_text(file)
    return tokenizer


def loss(model: LlamaForCausalLM, windows: list[list[int]]) -> torch.Tensor:
    logits = [model(torch.tensor([window[:-1]])).logits[0] for window in windows]
    return F.cross_entropy(torch.cat(logits), torch.tensor([token for window in windows for token in window[1:]]))


def expect(name: str, tokenizer: Tokenizer) -> dict[str, object]:
    model = LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = tokenizer.encode(PROMPT).ids
    written = model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0].tolist()
    tokens = tokenizer.encode(TEXT).ids
    cut = len(tokens) - len(tokens) // 10
    train = [tokens[min(start, cut - 1 - LENGTH) :][: LENGTH + 1] for start in range(0, cut - 1, LENGTH)]
    test = [tokens[start:][: LENGTH + 1] for start in range(cut - 1, len(tokens) - 1, LENGTH)]
    before = loss(model, test).item()
    loss(model, train).backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    continuation = tokenizer.decode(written).removeprefix(PROMPT)
    return {"before": before, "after": loss(model, test).item(), "prompt": PROMPT, "continuation": continuation}


if __name__ == "__main__":
    torch.manual_seed(0)
    expected = {name: expect(name, write(name)) for name in MODELS}
    Path("expected.json").write_text(json.dumps(expected, indent=2) + "\n")
