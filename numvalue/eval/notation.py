"""How prose and LaTeX write a quantity, and whether a number is the whole of one or a piece of an expression."""

import re
import unicodedata
from collections.abc import Callable

from numvalue.numerals import CURRENCY, Number, find_numbers

_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_START = r"(?<![0-9.,])"
_GAP = r"(?:\\[,;: ]|[ ~'_\u2019\u00a0\u2009\u202f])"
_UNIT = r"(?:\\(?:text|mathrm)\{[^{}0-9]{1,30}\}|(?<![A-Za-z])(?:[ckm]?m|s|ft|in|yd|mi|units?))"


def _without(pattern: str) -> Callable[[re.Match[str]], str]:
    return lambda match: re.sub(pattern, "", match[0])


def _mixed(match: re.Match[str]) -> str:
    whole, above, below = map(int, match.groups())
    return f"{whole * below + above}/{below}" if above < below else match[0]


#: In this order, they leave each quantity as one number or one fraction.
_RESPELLINGS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"\{,\}|,\\!", ","),
    (r"(?<![\w%)\]}])(?<![0-9] )[\u2010-\u2013\ufe63\uff0d](?=\\?[$€£¥]?\.?[0-9]|\\[dt]?frac)", "-"),
    (r"((?:####|[{=])\s*[-−]) +", r"\1"),
    (rf"(?<=[-−])\\?{CURRENCY}", ""),
    (rf"{_START}[1-9][0-9]{{0,2}}(?:{_GAP}[0-9]{{3}})+(?![0-9/])", _without(r"\D")),
    (rf"{_START}[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}}(?![0-9]|,[0-9])", _without(",")),  # lakhs and crores
    (rf"({_UNIT})(?:\^(?:-?[0-9]|\{{-?[0-9]\}})|[²³])", r"\1"),
    (r"\^(?:\\circ|\{\\circ\})", "°"),
    (r"[¼-¾⅐-⅞]", lambda match: " " + unicodedata.normalize("NFKD", match[0]).replace("\u2044", "/")),
    (r"\\[dt]?frac([0-9])([0-9])", r"\\frac{\1}{\2}"),
    (r"(?<=[0-9])(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac\{(-?[0-9.,]+)\}\{([0-9.,]+)\}", r"\1/\2"),
    (rf"{_START}(?<!/)([0-9]{{1,30}})(?:{_GAP}+| and )([0-9]{{1,30}})/([0-9]{{1,30}})(?![0-9]|[.,/][0-9])", _mixed),
    (
        rf"{_START}([0-9][0-9,]*+(?:\.[0-9]++)?)(?: |\\text\{{ ?)({'|'.join(_SCALES)})\b",
        lambda match: f"{match[1]}e{_SCALES[match[2]]}" + r"\text{" * ("{" in match[0]),
    ),
]
_DENOMINATOR = re.compile(r" ?/ ?(?=[0-9])")
_OPERATOR = r"(?:[+*×·÷/]|\*\*|\\(?:times|cdot|div|pm)\b)"
_FUNCTION = r"(?:[√∛π]|\\(?:sqrt|pi|[dt]?frac|log|ln|sin|cos|tan|exp|binom)(?![a-z])|\b(?:sqrt|log|ln|sin|cos|tan)\()"
_GOES_ON = re.compile(
    rf"""[)}}]?[ ]?\^ | [²³¹⁰⁴-⁹⁻] | [,.:][0-9] | (?:[xyz]|pi)\b | (?:\\,|[ ])?{_FUNCTION}
    | \)?(?:{_OPERATOR}|[ ](?:{_OPERATOR}|[-−x])[ ])[ ]?\(?(?:\\?\$?[-−]?\.?[0-9]|{_FUNCTION})""",
    re.VERBOSE,
)
_LEADS_UP = re.compile(
    rf"""(?: (?:\^|{_FUNCTION})[ {{(\[]* | [0-9][,.:] | [0-9]x | }}{{
    | [0-9)}}](?:{_OPERATOR}|[ ](?:{_OPERATOR}|[-−x])[ ])[ ]?\(?\\?\$? )\Z""",
    re.VERBOSE,
)
_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mbox)\{([^{}0-9]*)\}")
_IN_FORMULA = re.compile(rf"[+^_!<>]|{_FUNCTION}|(?<![A-Za-z\\])[abeinxyz](?![A-Za-z])|, ?[-−]?[0-9]")


def plain(text: str) -> str:
    """With each quantity in the grammar's own spelling: `-$5` gives `-5`, and `3\\frac{1}{4}` gives `13/4`."""
    for pattern, spelling in _RESPELLINGS:
        text = re.sub(pattern, spelling, text)
    return text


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


def is_whole(number: Number, text: str, *, formula: bool = False) -> bool:
    """Whether no operator, function or variable binds it. Units and ranges do not. In a `formula` nothing is prose."""
    before, after = text[: number.start], text[number.end :]
    if _GOES_ON.match(after) or _LEADS_UP.search(before[-24:]) or re.match(r" [0-9]+/[0-9]", after):
        return False
    return not (formula and _IN_FORMULA.search(_TEXT.sub(" ", f"{before.rstrip('+ ')} {after}")))
