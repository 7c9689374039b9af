"""Warn of commas that the number grammar likely reads otherwise than the writer meant."""

import logging
import re
from collections.abc import Iterable, Sequence

from numvalue.data.example import Example, context_of
from numvalue.errors import shorten
from numvalue.numerals import find_numbers

logger = logging.getLogger(__name__)

_ITEM = r"[0-9]++(?:\.[0-9]++)?+"
_RUN = re.compile(rf"(?<![0-9]){_ITEM}(?:,[-−]?{_ITEM})++")
_OPENED = re.compile(r"(?:(?P<list>\[|[A-Za-z]\()|\(|(?<![A-Za-z}])\{) ?[-−]?\Z")  # not LaTeX's \boxed{
_CLOSED = re.compile(r" ?\\?[\])}]")
_AMOUNT = re.compile(r"[1-9][0-9]{0,2}(?:,[0-9]{3})+")
_PLAUSIBLE = len("99,999,999,999,999")
_SPACED = re.compile(r"\s*[-−]?[0-9]{1,3}(?:[\u00a0\u202f][0-9]{3})+(?:[.,][0-9]+)?\s*")  # a spreadsheet's groups
_ONE_NUMBER = re.compile(r"\s*[-+−]?(?:[0-9]+|[0-9]{1,3}(?:\.[0-9]{3})+)(?:,[0-9]+)?\s*%?\s*")


def warn_of_series(texts: Iterable[tuple[str, str]]) -> None:
    """Of runs such as `98,99,100,101`, whose values would be read as fewer and greater ones. Each text has a place."""
    found = [(place, run[0]) for place, text in texts if "," in text for run in _RUN.finditer(text) if _is_misread(run)]
    if found:
        place, run = found[0]
        logger.warning(
            "%s: %s is read as %s, since a comma before three digits marks thousands. %d such run(s) of commas look "
            "like no amount. If they are series, put a space after each comma.",
            place,
            shorten(run),
            shorten(" and ".join(number.text.replace(",", "") for number in find_numbers(run)), 80),
            len(found),
        )


def warn_of_examples(examples: Iterable[Example]) -> None:
    texts = ((each, text) for each in examples for text in (*context_of(each), each.completion))
    warn_of_series((each.origin or "An example", text) for each, text in texts)


def warn_of_number_formats(examples: Sequence[Example], *, semicolons: bool) -> None:
    """Where all prompts or all completions are one number each. Beside `semicolons`, even `1,250` is in doubt."""
    for part in ("prompt", "completion"):
        if spaced := next((each for each in examples if _SPACED.fullmatch(getattr(each, part))), None):
            place, text = spaced.origin, getattr(spaced, part)
            logger.warning("%s: %r is read as several numbers. If it is one, leave out its spaces.", place, text)
        if all(_ONE_NUMBER.fullmatch(getattr(each, part)) for each in examples):
            cells = [(each.origin, getattr(each, part)) for each in examples if "," in getattr(each, part)]
            certain = [cell for cell in cells if not _AMOUNT.fullmatch(cell[1].strip(" -+−%"))]
            for place, text in (certain or cells * semicolons)[:1]:
                logger.warning(
                    "%s: %s may have a decimal comma, but numvalue reads 1,250 as 1250, and 0,125 as 0 and 125. "
                    "If the file has decimal commas, save it with decimal points.",
                    place,
                    shorten(text),
                )


def _is_misread(match: re.Match[str]) -> bool:
    """A run that could be an amount is in doubt only if it is very long, or fills brackets as a list does."""
    run = match[0]
    whole, _, decimals = run.partition(".")
    if "," in decimals or not _AMOUNT.fullmatch(whole):
        return any("," in number.text for number in find_numbers(run))
    if len(whole) > _PLAUSIBLE and not whole.endswith(",000"):
        return True
    opened = _OPENED.search(match.string, max(match.start() - 4, 0), match.start())
    if not (opened and _CLOSED.match(match.string, match.end())) or ",0" in whole:  # no item begins with a zero
        return False
    return bool(opened["list"]) or whole.index(",") == 3  # accountants write a loss as (1,250)
