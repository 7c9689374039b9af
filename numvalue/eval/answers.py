"""The final answer in a worked solution, as GSM8K has them, and its exact value."""

import re
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context

from numvalue.errors import NumValueError
from numvalue.numerals import NUMBER, Number, find_numbers

_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN, traps=[])
_DRESS = r"[\s:*$€£¥\\(]*+"  # what may stand between an announcement and its number
_WORKING = r"[0-9.,]++ ?[-+*x×=] ?\$?[0-9]"  # a calculation, whose result is still to come
_ANNOUNCEMENTS = [
    re.compile(rf"{words}(?={NUMBER})", re.IGNORECASE)
    for words in (f"####{_DRESS}", r"\\boxed\{[^0-9}]{0,40}?", rf"answer(?: is|:){_DRESS}(?!{_WORKING})")
]
_LIST_MARK = re.compile(r"^[ \t#*]*+([0-9]{1,2})[.)] +(?=\S)", re.MULTILINE)
_NEXT_QUESTION = re.compile(r"\n[\s*#]*+(?:Q|Question|Problem|User|Human)(?::| [0-9]+[:.])")
_DENOMINATOR = re.compile(r" ?/ ?(?=[0-9])")
_MAY_GO_ON = re.compile(r"[.,/eE+\-− ]{0,2}|,[0-9]{1,2}")


def reference(completion: str) -> str | None:
    """The answer of a completion whose last line holds `####` and one number, and else None."""
    _, marker, rest = _plain(completion).strip().rpartition("\n")[2].rpartition("####")
    found = quantities(rest) if marker else []
    return found[0].text if len(found) == 1 and _ANNOUNCEMENTS[0].match(marker + rest) else None


def final_answer(text: str, *, finished: bool) -> str:
    """The number that `text` gives as its answer, or "" if it gives none.

    That is the first one after `####`, else in `\\boxed{}`, else after "answer is", else the last one. A further
    question that the model makes up is not read. Nor does a number count that the budget of tokens may have cut.
    """
    text, *further = _NEXT_QUESTION.split(_plain(text).lstrip(), maxsplit=1)
    if (mark := _LIST_MARK.search(text)) and mark[1] == "1" and quantities(bare := _LIST_MARK.sub("", text)):
        text = bare
    announced = next(filter(None, (pattern.search(text) for pattern in _ANNOUNCEMENTS)), None)
    text = text[announced.end() :] if announced else text
    if not (found := quantities(text)):
        return ""
    answer = found[0 if announced else -1]
    return "" if not (finished or further) and _MAY_GO_ON.fullmatch(text, answer.end) else answer.text


def same_value(first: str, second: str) -> bool:
    """Whether two answers are equal, exactly: `1,000.00` and `1e3`, or `3/4` and `0.75`."""
    try:
        (a, b), (c, d) = ([each.value for each in find_numbers(f"{text}/1")[:2]] for text in (first, second))
    except NumValueError:  # an exponent that no Decimal holds
        return first == second
    return bool(b and d) and _EXACT.multiply(a, d) == _EXACT.multiply(c, b)


def canonical(answer: str) -> str:
    """Without the commas and zeros that leave the value as it is: `1,000.50` gives `1000.5`."""
    answer = re.sub(r"(?<![0-9.])0+(?=[0-9])", "", answer.replace(",", ""))
    return re.sub(
        r"\.[0-9]+", lambda decimals: decimals[0].rstrip("0").rstrip("."), re.sub(r"^(\D?)\.", r"\g<1>0.", answer)
    )


def _plain(text: str) -> str:
    """Without what would part a number from its sign or its digits: `-$5`, and LaTeX's `1{,}000` and `\\frac`."""
    text = re.sub(r"(?<=[-−])\\?[$€£¥]", "", re.sub(r"\{,\}|,\\!", ",", text))
    return re.sub(r"\\[dt]?frac\{([0-9]+)\}\{([0-9]+)\}", r"\1/\2", text)


def quantities(text: str) -> list[Number]:
    """The numbers of `text`, with a fraction such as `3/4` as one."""
    found: list[Number] = []
    for number in find_numbers(text):
        bar = _DENOMINATOR.match(text, found[-1].end) if found and "/" not in found[-1].text else None
        if bar and bar.end() == number.start:
            above = found.pop()
            number = Number(f"{above.text}/{number.text}", above.start, number.end)
        found.append(number)
    return found
