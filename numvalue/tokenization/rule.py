"""The `<num>` rule as `tokenizers` normalizers, so that it is saved in `tokenizer.json`."""

from typing import Any

from tokenizers import Regex, normalizers

from numvalue.numerals import DIGITS, JOINER, MINUS_SIGNS, NO_NUM, NUM_TOKEN, NUMBER, SKIPPED

_MARK = "\ufdd0\ufdd1"  # noncharacters, which Unicode reserves for a program's internal use


def number_rule() -> list[normalizers.Normalizer]:
    """Normalizers that put `<num>` before each number, ahead of its sign and of one leading space.

    Inserting `<num>` with an empty match would give it the offsets of the character before, and
    `assistant_masks` would then miss an answer's first `<num>`. So a mark goes in first, and is then
    replaced together with the number's first character.
    """
    item = f"(?:{SKIPPED}| ?{NUMBER})"
    # Every digit belongs to an item, which starts at most four characters earlier (" -$."). Text before
    # that is passed in blocks: one step per character would exhaust Oniguruma on megabytes without digits.
    gap = "(?>(?:[^0-9]{1,256}(?=[^0-9]{4}))*)[^0-9]{0,4}?"
    return [
        # From where the last match ended, pass one item and the gap after it, and mark the next item.
        normalizers.Replace(Regex(rf"\G(?>{item}?){gap}\K(?={item})"), _MARK),
        normalizers.Prepend(_MARK),
        # Unmark what has its <num> already, and what is skipped. The mark hides the joiner from SKIPPED.
        normalizers.Replace(
            Regex(rf"(?<={NUM_TOKEN}){_MARK}|(?<=[{JOINER}]){_MARK}(?=[0-9])|{_MARK}(?! ?{NUMBER})"), ""
        ),
        *(normalizers.Replace(_MARK + first, NUM_TOKEN + first) for first in f"{DIGITS}{MINUS_SIGNS}. "),
        normalizers.Replace(Regex(f"{NO_NUM}(?:{NUM_TOKEN})?"), ""),
    ]


def without_rule(normalizer: Any) -> list[normalizers.Normalizer]:
    """A tokenizer's own steps, less those of any version of the rule."""
    steps: Any = normalizer if isinstance(normalizer, normalizers.Sequence) else filter(None, [normalizer])
    return [step for step in steps if not any(mark.encode() in step.__getstate__() for mark in (_MARK, NO_NUM))]
