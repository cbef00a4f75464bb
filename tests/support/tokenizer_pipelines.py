"""Small tokenizers, trained here, with the pipelines that model families publish."""

import json
import tempfile
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from gorgon.packaging.apps.text_export import export_text, samples
from gorgon.packaging.apps.text_export.native import NativeText
from gorgon.runtime.text.tokenizer import Tokenizer as EngineTokenizer

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LLAMA3 = CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN = LLAMA3.replace("{1,3}", "")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
BY_CASE = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{CONTRACTIONS}?|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{CONTRACTIONS}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MARKERS = [
    *("<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def corpus():
    return samples.texts(1500, (), seed=99) + samples.texts(0, ()) * 20


@cache
def _trained(byte_level):
    """Trained on whole lines, so that merges cross every boundary and any wrong split shows in the ids."""
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": pre.ByteLevel.alphabet()}
    else:
        tokenizer.normalizer = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
        options = {"limit_alphabet": 200}
    trainer = trainers.BpeTrainer(vocab_size=1500, max_token_length=12, show_progress=False, **options)
    tokenizer.train_from_iterator(corpus(), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [tuple(pair) for pair in model["merges"]]


def _model(byte_level, extra_pieces, **options):
    pieces, merges = _trained(byte_level)
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys([*extra_pieces, *pieces]))}
    return Tokenizer(models.BPE(vocabulary, merges, **options))


def _finish(tokenizer, around, markers=MARKERS):
    tokenizer.add_special_tokens(["<s>", "</s>", *markers])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>")])
    if around:
        ids = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "</s>")]
        tokenizer.post_processor = processors.TemplateProcessing(single=around, special_tokens=ids)
    return tokenizer


def byte_level(*steps, normalizer=None, around=None, **options):
    # No merge makes these words: only ignore_merges reaches them.
    tokenizer = _model(True, ["Ġjump", "ĠÐ¼", "202", "ĠZ"], **options)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre.Sequence(list(steps))
    tokenizer.decoder = decoders.ByteLevel()
    return _finish(tokenizer, around)


def split_bytes(pattern, behavior="isolated", invert=False, **options):
    to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return byte_level(pre.Split(Regex(pattern), behavior, invert), to_bytes, **options)


def sentencepiece(normalizer=None, step=None, strip=True, markers=MARKERS, bytes_kept=256, **options):
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True} | options
    tokenizer = _model(False, ["<unk>", "<s>", "</s>", *BYTE_TOKENS[:bytes_kept]], **options)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, step
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * strip)
    return _finish(tokenizer, "<s> $A", ["<unk>", *markers])


def spaces_as_marks():
    return norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])


def gemma():
    tokenizer = sentencepiece(norm.Replace(" ", "▁"), pre.Split(" ", "merged_with_previous"), strip=False)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "\n\n", "▁▁", "\t")])
    return tokenizer


def phi3():
    markers = [AddedToken(text, rstrip=True, normalized=False) for text in MARKERS]
    return sentencepiece(spaces_as_marks(), markers=markers)


def every_flag(tokenizer):
    for bits in range(32):
        flags = dict(zip(("lstrip", "rstrip", "single_word", "normalized", "special"), f"{bits:05b}", strict=True))
        tokenizer.add_tokens([AddedToken(f"t{bits} é", **{name: bit == "1" for name, bit in flags.items()})])
    tokenizer.add_tokens(["t1", "the", " é", AddedToken("\n\n", normalized=False), AddedToken("a", single_word=True)])
    return tokenizer


def with_decoder(tokenizer, decoder):
    tokenizer.decoder = decoder
    return tokenizer


PIPELINES = {
    "gpt2": lambda: byte_level(pre.ByteLevel(add_prefix_space=False)),
    "prefix-space": lambda: byte_level(pre.Digits(), pre.ByteLevel(add_prefix_space=True), around="<s> $A </s>"),
    "smollm2": lambda: byte_level(pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)),
    "llama3": lambda: split_bytes(LLAMA3, around="<s> $A", ignore_merges=True),
    "qwen": lambda: split_bytes(QWEN, normalizer=norm.NFC()),
    "phi4": lambda: split_bytes(BY_CASE, "removed", invert=True),
    "llama2": lambda: sentencepiece(spaces_as_marks()),
    "mistral": lambda: sentencepiece(step=pre.Metaspace(prepend_scheme="first", split=False)),
    "gemma": gemma,
    "phi3": phi3,
    "metaspace": lambda: with_decoder(sentencepiece(step=pre.Metaspace(), ignore_merges=True), decoders.Metaspace()),
    "some-bytes": lambda: sentencepiece(step=pre.Metaspace(prepend_scheme="never"), bytes_kept=0xE4),
    "unfused-unknown": lambda: with_decoder(sentencepiece(fuse_unk=False, byte_fallback=False), None),
    "no-unknown": lambda: sentencepiece(unk_token=None, byte_fallback=False),
    "flags-bytes": lambda: every_flag(split_bytes(QWEN, normalizer=norm.NFC())),
    "flags-prepend": lambda: every_flag(sentencepiece(spaces_as_marks())),
    "flags-metaspace": lambda: every_flag(sentencepiece(step=pre.Metaspace(prepend_scheme="first"))),
}


def save(tokenizer, folder, template=None):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def table_of(folder, check=False):
    with tempfile.TemporaryDirectory() as output:
        return export_text(folder, output, check=check).read_bytes()


def both(folder, check=False):
    """The C tokenizer and the Python one."""
    return NativeText(table_of(folder, check)), EngineTokenizer(Path(folder))


def added_tokens(tokenizer):
    return [token.content for token in tokenizer.get_added_tokens_decoder().values()]
