"""The final answer in a worked solution, as GSM8K has them, and its exact value."""

import re
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context

from numvalue.errors import NumValueError
from numvalue.eval.notation import is_whole, plain, quantities
from numvalue.numerals import NUMBER, Number, find_numbers

_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN, traps=[])
_DRESS = r"[\s:*$€£¥\\(]*+"  # what may stand between an announcement and its number
_WORKING = r"[0-9.,]++ ?[-+*x×=] ?\$?[0-9]"  # a calculation, whose result is still to come
_MARKED = re.compile(rf"####{_DRESS}(?={NUMBER})")
_SAID = re.compile(rf"answer(?: is|:){_DRESS}(?!{_WORKING})(?={NUMBER})", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_RESULT = re.compile(rf"[^=\nA-Za-z]{{0,200}}={_DRESS}(?={NUMBER})")
_THOUGHT = re.compile(r"\A.*</think(?:ing)?>|<think(?:ing)?>.*", re.DOTALL)
_LIST_MARK = re.compile(r"^[ \t#*]*+([0-9]{1,2})[.)] +(?=\S)", re.MULTILINE)
_NEXT_QUESTION = re.compile(r"\n[\s*#]*+(?:Q|Question|Problem|User|Human)(?::| [0-9]+[:.])")
_MAY_GO_ON = re.compile(r"[.,/eE+\-− ]{0,2}|,[0-9]{1,2}")


def reference(completion: str) -> str | None:
    """The answer of a completion whose last line holds `####` and one number, and else None."""
    _, marker, rest = completion.strip().rpartition("\n")[2].rpartition("####")
    found = quantities(line := plain(marker + rest)) if marker else []
    return found[0].text if len(found) == 1 and _MARKED.match(line) and is_whole(found[0], line) else None


def final_answer(text: str, *, finished: bool) -> str:
    """The number that `text` gives as its answer, or "" if it gives none, or only a piece of an expression.

    That is the first one after `####`, else that of the last `\\boxed{}`, else after the last "answer is", else the
    last one. Thoughts are not read, nor a further question that the model makes up, nor a number that the budget of
    tokens may have cut.
    """
    text, *further = _NEXT_QUESTION.split(plain(_THOUGHT.sub("", text)).lstrip(), maxsplit=1)
    if (mark := _LIST_MARK.search(text)) and mark[1] == "1" and quantities(bare := _LIST_MARK.sub("", text)):
        text = bare
    if marked := _MARKED.search(text):
        answer = _first(text, marked.end())
    elif boxes := [box for box in _BOX.finditer(text) if not text.startswith("}", box.end())]:
        return _boxed(text[boxes[-1].end() :])
    elif said := list(_SAID.finditer(text)):
        answer = _first(text, said[-1].end())
    else:
        answer = next(reversed(quantities(text)), None)
    if answer is None or not is_whole(answer, text):
        return ""
    return "" if not (finished or further) and _MAY_GO_ON.fullmatch(text, answer.end) else answer.text


def _first(text: str, start: int) -> Number | None:
    """The number at `start`, or the result of the calculation that it begins."""
    for number in quantities(text):
        if number.start >= start:
            if is_whole(number, text) or not (result := _RESULT.match(text, number.end)):
                return number
            start = result.end()
    return None


def _boxed(text: str) -> str:
    """`text` follows the box's opening brace. Only what stands after its last `=` counts."""
    depth = 1
    for brace in re.finditer("[{}]", text):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            content = re.split(r"=|\\approx", text[: brace.start()])[-1]
            found = quantities(content)
            return found[0].text if found and is_whole(found[0], content, formula=True) else ""
    return ""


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
    answer = re.sub(r"^(\D?)\.", r"\g<1>0.", answer)
    return re.sub(r"\.[0-9]+", lambda decimals: decimals[0].rstrip("0").rstrip("."), answer)
