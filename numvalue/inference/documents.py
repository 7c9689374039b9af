"""Raw text as token ids, and those packed into blocks that cut no number."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from numvalue.errors import NumValueError
from numvalue.inference.rows import Row
from numvalue.numerals import find_numbers, grammar_of

Block = list[Row]  #: pieces of documents, side by side. Each one's prompt is context, and is not predicted
_AT_ONCE = 256  # texts


class Document(NamedTuple):
    ids: list[int]  #: with the start token
    numbers: np.ndarray  #: for each token, which of the text's numbers it is part of, or -1
    number_bytes: int  #: of the text. Here a number includes its `<num>`, and one space before it

    def ended(self, token: int) -> "Document":
        return self._replace(ids=[*self.ids, token], numbers=np.append(self.numbers, -1))


def start_token(tokenizer: PreTrainedTokenizerBase) -> int:
    first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if first is None:
        raise NumValueError("The text's first token needs one before it. Set the tokenizer's bos_token or eos_token.")
    return int(first)


def tokenized(texts: Sequence[str], tokenizer: PreTrainedTokenizerBase, config: object = None) -> Iterator[Document]:
    """Numbers are found in the text, by the grammar of the model's `config`, with or without `<num>`."""
    if not tokenizer.is_fast:
        raise NumValueError("Raw text needs a fast tokenizer, which tells where its tokens stand. Use such a one.")
    first = start_token(tokenizer)
    for at in range(0, len(texts), _AT_ONCE):
        some = list(texts[at : at + _AT_ONCE])
        encodings = tokenizer(some, add_special_tokens=False, return_attention_mask=False, verbose=False).encodings
        for text, encoding in zip(some, encodings, strict=True):
            found = find_numbers(text, grammar_version=grammar_of(config))
            spans = [(each.start - text.endswith(" ", 0, each.start), each.end) for each in found]
            starts, ends = np.array([*spans, (np.inf, np.inf)]).T
            left, right = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
            coming = np.searchsorted(ends, left, side="right")
            numbers = np.where(starts[coming] < np.maximum(right, left + 1), coming, -1)
            size = sum(len(text[start:end].encode()) for start, end in spans)
            yield Document([first, *encoding.ids], np.append(-1, numbers), size)


def pack(documents: Iterable[Document], size: int) -> Iterator[Block]:
    """Blocks of up to `size` tokens, in which each token but a document's first is predicted exactly once.

    A document that goes on in the next block repeats there its last token, or its last number. Only a number that
    fills a block is split.
    """
    block: Block = []
    room = size
    for ids, numbers, _ in documents:
        free = np.append((numbers < 0) | (np.diff(numbers, prepend=-1) != 0), True)  # for a cut before each token
        back = np.maximum.accumulate(np.arange(len(free)) * free).tolist()
        done = 1
        while done < len(ids):
            start = back[done - 1]
            end = back[min(start + room, len(ids))]
            if end <= done and block:
                yield block
                block, room = [], size
                continue
            if end <= done:
                start, end = done - 1, min(done - 1 + size, len(ids))
                end = back[end] if back[end] > done else end
            block.append(Row(ids[start:done], ids[done:end]))
            room, done = room - (end - start), end
    if block:
        yield block
