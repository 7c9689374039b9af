"""What each token of a vocabulary spells."""

import json
import re

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from numvalue.numerals import GRAMMAR_VERSION, MARKER, NUM_TOKEN, STOP, reader_spelling

SINGLE_DIGIT = re.compile(b" ?[0-9]")
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def token_bytes(backend: Tokenizer) -> dict[int, bytes]:
    """The bytes that each ordinary token adds to a text. Special tokens are left out.

    Bytes, since a token may hold part of a character, such as a third of the minus sign U+2212.
    """
    added = backend.get_added_tokens_decoder()
    decoder = json.dumps(json.loads(backend.to_str())["decoder"])
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()} if "ByteLevel" in decoder else {}

    def decode(*tokens: str) -> str:
        return backend.decoder.decode(list(tokens)) if backend.decoder else " ".join(tokens)

    def spell(token: str) -> bytes:
        if byte_of and all(char in byte_of for char in token):
            return bytes(byte_of[char] for char in token)
        if "ByteFallback" in decoder and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # After an anchor, since decoders strip the space that a text's first token begins with.
        return decode("a", token)[len(decode("a")) :].encode()

    return {
        index: spell(token)
        for token, index in backend.get_vocab().items()
        if not (index in added and added[index].special)
    }


def reader_spellings(backend: Tokenizer, grammar_version: int = GRAMMAR_VERSION) -> list[bytes]:
    """For each token id, what the model's reader of ids needs to know of it."""
    vocabulary = backend.get_vocab()
    spellings = [STOP] * (max(vocabulary.values()) + 1)
    for index, spelled in token_bytes(backend).items():
        spellings[index] = reader_spelling(spelled, grammar_version)
    if NUM_TOKEN in vocabulary:
        spellings[vocabulary[NUM_TOKEN]] = MARKER
    return spellings
