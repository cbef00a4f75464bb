"""How text is split before merging, for each `tokenizer.ggml.pre` of llama.cpp. A GGUF holds only that name."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Splits:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a piece that is a token is not merged from its bytes
    adds_bos: bool = False  # unless the file says otherwise
    byte_level: bool = True  # or else tokens are spelled as in SentencePiece


_DIGIT = r"\p{N}"
_DIGITS = r"\p{N}+"
_THREE_DIGITS = r"\p{N}{1,3}"
_THOUSANDS = r"\d{1,3}(?=(?:\d{3})*(?!\d))"  # groups of three, counted from the right
_SPACES = r"\s+(?!\S)|\s+"
_LINES = r"[^\n]+|\n+"
_CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"


def _gpt4(
    digits: str = _DIGIT,
    words: str = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+",
    symbols: str = rf"{_SYMBOLS}[\r\n]*",
    newlines: str = r"\s*[\r\n]+",
    spaces: str = _SPACES,
) -> str:
    """Returns the pattern that most vocabularies since GPT-4's vary."""
    return "|".join((words, digits, symbols, newlines, spaces))


def _cased_words(suffix: str = f"{_CONTRACTION}?", only: str = "") -> str:
    """Returns the pattern of words that end where lower case turns to upper."""
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


_LLAMA3 = _gpt4(_THREE_DIGITS)
_QWEN2 = _gpt4()
_QWEN35 = _gpt4(words=rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+", symbols=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_PATH_SYMBOLS = rf"{_SYMBOLS}[\r\n/]*"
_GPT4O = _gpt4(_THREE_DIGITS, _cased_words(), _PATH_SYMBOLS)
_TEKKEN = _gpt4(_DIGIT, _cased_words(suffix=""), _PATH_SYMBOLS)
_KIMI = _gpt4(_THREE_DIGITS, r"\p{Han}+|" + _cased_words(only=r"&&[^\p{Han}]"))
_JAIS2_SPACES = "|".join(rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")) + r"|\s"
_EXAONE_WORDS = rf"{_CONTRACTION}|{_LEAD}(?:\p{{L}}\p{{M}}*(?: \p{{L}}\p{{M}}*)*)+"
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_FALCON_SYMBOLS = r"\p{P}$+<=>^~|"

_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_HAN_AND_HANGUL = "[\u0800-\u9fa5\uac00-\ud7ff]+"
_DEEPSEEK3_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
_DEEPSEEK3 = rf"{_DEEPSEEK3_WORDS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_DEEPSEEK_LETTERS = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376"
    "\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77"
    "\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d"
    "\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4"
    "\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d"
    "\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a"
    "\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+(?![\s\S])",
    _HAN_AND_HANGUL,
    _DIGITS,
)
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f"
    f"\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)
_AFMOE_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\uf900-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff\u1780-\u17ff"
    "\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_CHAMELEON = ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]", _GPT2)
_GEMMA4 = Splits((_LINES,), adds_bos=True, byte_level=False)

_SPLITS_BY_NAMES = {
    "default": Splits((f"[{_FALCON_SYMBOLS}]+", _GPT2, _DIGITS, "[0-9]{3}")),
    "falcon": Splits((f"[{_FALCON_SYMBOLS}`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert": Splits((_GPT2,)),
    "jina-es jina-de jina-v2-es jina-v2-de jina-v1-en jina-v2-code roberta-bpe": Splits((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splits((_DIGIT, _GPT2)),
    "chameleon": Splits(_CHAMELEON, adds_bos=True),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano": Splits(
        (_LLAMA3,), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Splits((_LLAMA3,)),
    "glm4 glm5": Splits((_LLAMA3,), whole_words=True),
    "jais-2": Splits((_gpt4(_THREE_DIGITS, spaces=_JAIS2_SPACES),)),
    "minicpm5": Splits((_THREE_DIGITS, _gpt4(_DIGITS)), whole_words=True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2": Splits((_QWEN2,)),
    "qwen35": Splits((_QWEN35,)),
    "laguna": Splits((_LINES, _QWEN2)),
    "bailingmoe bailingmoe2 llada-moe": Splits((_gpt4(newlines=r"\s*[\r\n]"),)),
    "seed-coder": Splits((_gpt4(symbols=_SYMBOLS),)),
    "ufakzeka": Splits((_gpt4(words=rf"{_LEAD}\p{{L}}+"),)),
    "exaone-moe": Splits((_gpt4(_DIGIT, _EXAONE_WORDS, rf"{_SYMBOLS}[\r\n/]?", r"\s*[\r\n]"),)),
    "tekken": Splits((_TEKKEN,), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Splits((_GPT4O,)),
    "granite-embed-multi-97m": Splits((_GPT4O,), whole_words=True),
    "tiny_aya cohere2moe": Splits((_THOUSANDS, _GPT4O)),
    "youtu": Splits((_YOUTU_SCRIPTS, _gpt4(_DIGIT, _cased_words(), _PATH_SYMBOLS)), whole_words=True),
    "kimi-k2": Splits((_KIMI,)),
    "superbpe": Splits((_DIGITS, r"(?=(\d{3})+(?!\d))")),
    "deepseek-llm": Splits(_DEEPSEEK),
    "deepseek-coder": Splits((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, _DIGIT)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Splits((_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)),
    "spark2_5": Splits((_THREE_DIGITS, _HAN_AND_KANA, rf"{_DEEPSEEK3_WORDS}|[\r\n]|{_SPACES}", _DIGIT)),
    "afmoe": Splits((_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK3)),
    "bloom poro-chat gpt3-finnish": Splits((_BLOOM,)),
    "viking": Splits((_BLOOM, _DIGIT)),
    "gemma4 granite-embed-multi-311m": _GEMMA4,
    "sarvam-moe": replace(_GEMMA4, adds_bos=False),
}
SPLITS = {name: splits for names, splits in _SPLITS_BY_NAMES.items() for name in names.split()}
