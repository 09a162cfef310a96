"""Writes tokenizers of the kinds that Llama models ship, with what the tokenizers package makes of some texts.

Usage: make_tokenizers.py FILE.json.gz [RANDOM_TEXTS]
"""

import gzip
import json
import random
import sys

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

TEXTS = [
    "The cat's hat isn't here; THEY'LL say we've 1234567 or 3.14 more.",
    "def f(x):\n        return  x  +   1\t# note   \n\n\n  aaaaa ------- ",
    "Où est l'élève? Ça, naïve façade, Straße, İstanbul, cafe\u0301, ﬁn ½ x²",
    "Привет, мир! Καλημέρα κόσμε. שלום עולם مرحبا ١٢٣ नमस्ते दुनिया สวัสดี",
    "你好，世界。こんにちは　世界 안녕하세요 🙂👩‍👩‍👧 \u00a0\u2003\u0085 ▁x",
    "<s>one</s> two <s> three  <tool>  four<tool>five <tools> [NEW] x[NEW]\r\n",
    " leading",
    "",
]
UNSEEN = "Ωμέγα ሰላም 𝔘𝔫𝔦 ꙮꙮ \x01\x7f"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BEGIN = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])


def trained(tokenizer: Tokenizer, byte_level: bool) -> Tokenizer:
    special = ["<unk>", "<s>", "</s>"]
    fallback = [f"<0x{byte:02X}>" for byte in range(256)] if tokenizer.model.byte_fallback else []
    alphabet = pre.ByteLevel.alphabet() if byte_level else []
    trainer = trainers.BpeTrainer(
        vocab_size=560, special_tokens=special + fallback, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*TEXTS, *TEXTS[:2] * 3], trainer)
    file = json.loads(tokenizer.to_str())
    file["added_tokens"] = file["added_tokens"][: len(special)]  # bytes are plain tokens
    tokenizer = Tokenizer.from_str(json.dumps(file))
    stripped = AddedToken("<tool>", lstrip=True, rstrip=True, normalized=False)
    tokenizer.add_tokens([stripped, AddedToken("<tools>", normalized=False), AddedToken("[NEW]", normalized=True)])
    return tokenizer


def make(model: models.BPE, **stages: object) -> Tokenizer:
    tokenizer = Tokenizer(model)
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    return trained(tokenizer, isinstance(stages["decoder"], decoders.ByteLevel))


def kinds() -> dict[str, Tokenizer]:
    def pieces(fallback: bool = True) -> models.BPE:
        return models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=fallback)

    by_bytes = decoders.ByteLevel()
    spaces = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    return {
        "gpt2": make(models.BPE(), pre_tokenizer=pre.ByteLevel(add_prefix_space=False), decoder=by_bytes),
        "prefixed": make(models.BPE(), normalizer=normalizers.NFKC(), pre_tokenizer=pre.ByteLevel(), decoder=by_bytes),
        "smollm": make(
            models.BPE(),
            pre_tokenizer=pre.Sequence([pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]),
            decoder=by_bytes,
        ),
        "llama3": make(
            models.BPE(ignore_merges=True),
            pre_tokenizer=pre.Sequence(
                [pre.Split(Regex(LLAMA3), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)]
            ),
            post_processor=processors.Sequence([processors.ByteLevel(), BEGIN]),
            decoder=by_bytes,
        ),
        "llama2": make(
            pieces(),
            normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
            post_processor=BEGIN,
            decoder=decoders.Sequence(spaces),
        ),
        "metaspace first": make(
            pieces(),
            pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False),
            post_processor=BEGIN,
            decoder=decoders.Sequence(spaces),
        ),
        "metaspace": make(pieces(fallback=False), pre_tokenizer=pre.Metaspace(), decoder=decoders.Metaspace()),
    }


def main() -> None:
    random.seed(1)
    source = " ".join([*TEXTS, UNSEEN])

    def snippet() -> str:
        return source[random.randrange(len(source)) :][: random.randint(1, 9)]

    count = int(sys.argv[2]) if sys.argv[2:] else 10
    texts = [*TEXTS, UNSEEN, *("".join(snippet() for _ in range(12)) for _ in range(count))]
    cases = {}
    for name, tokenizer in kinds().items():
        ids = [tokenizer.encode(text).ids for text in texts]
        lead = tokenizer.token_to_id("x")  # Decode continues a text
        decoded = [tokenizer.decode([lead, *each])[1:] for each in ids]
        cases[name] = {"file": json.loads(tokenizer.to_str()), "texts": texts, "ids": ids, "decoded": decoded}
    with gzip.GzipFile(sys.argv[1], "wb", mtime=0) as file:
        file.write(json.dumps(cases, ensure_ascii=False).encode())


if __name__ == "__main__":
    main()
