"""How byte-level vocabularies spell bytes: a printable one as itself, and the others as U+0100 onwards."""

# In tokenizer.json, the pre-tokeniser that only spells bytes so, and the decoder.
BYTE_LEVEL_STEP = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}

_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE}
BYTE_OF_CHARACTER |= {chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)}
_CHARACTER_OF_BYTE = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}


def spell_bytes(token: bytes) -> str:
    return token.decode("latin-1").translate(_CHARACTER_OF_BYTE)
