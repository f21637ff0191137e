"""Small tokenizers, trained on the spot, in each layout that the supported families ship."""

import json
import random
from functools import cache

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from fairlane.bench.words import WORDS

SPECIALS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]"]
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
KINDS = ["byte-level", "split-regex", "sentencepiece-legacy", "metaspace-first", "metaspace-always"]

_ODDITIES = [
    "é",
    "e\u0301",
    "日本語",
    "🌊",
    "👩‍👩‍👧",
    "\n",
    "\n\n",
    "  ",
    "\t",
    "'s",
    "12345",
    "...",
    "\r\n",
    "Привет",
    "<",
    "[",
]


def random_text(rng, words):
    return "".join(rng.choice(_ODDITIES) if rng.random() < 0.25 else " " + rng.choice(WORDS) for _ in range(words))


def tiny_tokenizer(kind):
    return Tokenizer.from_str(_train(kind))


@cache
def _train(kind):
    byte_level = kind in ("byte-level", "split-regex")
    tokenizer = Tokenizer(models.BPE() if byte_level else models.BPE(unk_token="<unk>", byte_fallback=True))
    if kind == "byte-level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "split-regex":
        words = pre_tokenizers.Split(Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if byte_level else [chr(code) for code in range(33, 127)]
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([" ".join(WORDS)] * 2, trainer)
    if byte_level:
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer.to_str()

    if kind == "sentencepiece-legacy":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.pre_tokenizer = None
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind.removeprefix("metaspace-"), split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    document = json.loads(tokenizer.to_str())
    vocab = document["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    return json.dumps(document)


def texts(count, words):
    return [random_text(random.Random(seed), words) for seed in range(count)]
