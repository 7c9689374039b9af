"""Made-up text that teaches a calculator: patterns from `texts/`, filled with random numbers.

A pattern is a line `EXPRESSION | TEXT`, such as `a - b | Take {b} from {a}.` Every `_HELD_OUT`th line of a file is kept
out of training, so that a score is on wordings that the model has never met. A language model wrote the lines.
"""

import re
from contextlib import suppress
from decimal import Decimal
from functools import cache
from pathlib import Path
from random import Random
from typing import NamedTuple

from numvalue.calculator.expressions import Unreadable, last_expression
from numvalue.calculator.values import spelled
from numvalue.data.example import ASSISTANT, Example, Turn
from numvalue.numerals import plainly

_FOLDER = Path(__file__).with_name("texts")
_HELD_OUT, _LIMIT = 12, 1024
_SLOT, _VARIABLE = re.compile(r"\{(\w+)\}"), re.compile(r"\b[a-fr]\b")
_QUOTIENT = re.compile(r"([a-f]) ÷ ([a-f]|[0-9]+)")
#: The digits of an operand, as ranges with their weights. Long numbers cost many tokens, and teach little more.
_ASKED, _TOLD = {(1, 3): 60, (4, 8): 24, (9, 16): 10, (17, 32): 6}, {(1, 2): 62, (2, 4): 26, (5, 9): 12}
#: The shapes of written expressions, where each `?` is any operation, and the ways to write an operation.
_SHAPES = ("a ? b",) * 5 + ("(a ? b) ? c",) * 3 + ("a ? (b ? c)", "a ? b ? c", "(a ? b) ? (c ? d)", "(a ? b ? c) ? d")
_SIGNS = {"+": ["+"], "-": ["-"], "×": ["*", "*", "×", "x"], "÷": ["/", "/", "÷"]}
_WORDS = {"+": ["plus"], "-": ["minus"], "×": ["times", "multiplied by"], "÷": ["divided by", "over"]}
_CONVERSATION = 380  # characters, after which no further question is asked
_NOTES, _UNDEFINED = 150, "undefined"
_FAMILIAR = str.maketrans("×÷", "*/")  # each is one token, which a backbone knows from code and sums
_NAMES = """Ava Ben Carla Dev Elena Farid Grace Hugo Ines Jack Kim Leo Maya Noah Olga Paul Quinn Rosa Sam Tina Uma
Victor Wendy Yusuf Zoe Adam Bella Chen Dora Ed Fiona Greg Hana Ivan Julia Kofi Lucy Max Nina Oscar Priya Ravi Sara"""
_THINGS = """apples beads books bottles buttons candles cards coins cookies crayons cups eggs flowers keys lemons
marbles nails oranges peaches pebbles pencils pens plums postcards ribbons shells stamps stickers sweets tickets toys"""
_SYSTEM = ("You are a helpful assistant.", "Be brief.", "You are a patient tutor.", "Answer the user's questions.")


class Sum(NamedTuple):
    text: str
    formula: str
    result: str


@cache
def lines(name: str, *, held_out: bool = False) -> list[str]:
    every = [line for path in sorted(_FOLDER.glob(f"{name}*.txt")) for line in path.read_text("utf-8").splitlines()]
    return [line.replace("\\n", "\n") for at, line in enumerate(every) if (at % _HELD_OUT == 0) == held_out]


def number(rng: Random, digits: int, *, decimals: int = 0, negative: bool = False, grouped: bool = False) -> str:
    whole = rng.randrange(max(10 ** (digits - 1), 2), 10**digits) if digits else 0
    fraction = "." + "".join(rng.choices("0123456789", k=decimals)) if decimals else ""
    return f"{'-' * negative}{whole:{',' * grouped}}{fraction}"


class Maker:
    """Each file's lines are dealt like cards, so that a short run meets as many as it can."""

    def __init__(self, seed: str, *, held_out: bool = False) -> None:
        self.rng, self._held_out = Random(seed), held_out
        self._decks: dict[str, list[str]] = {}

    def conversation(self) -> Example:
        """One question or several, each answered by its sum, such as `48213 * 77 = 3712401`."""
        rng, last = self.rng, None
        turns = [Turn("system", rng.choice(_SYSTEM))] * (rng.random() < 0.35)
        while sum(len(each.content) + sum(map(str.isdigit, each.content)) * 3 for each in turns) < _CONVERSATION:
            follows = last is not None and len(last.result) < 12 and last.result != _UNDEFINED and rng.random() < 0.07
            last = self.fill("follow-ups", last.result) if follows and last else self._any_question()
            turns += [Turn("user", last.text), Turn(ASSISTANT, f"{last.formula.translate(_FAMILIAR)} = {last.result}")]
        return Example(turns[-2].content, turns[-1].content, turns=tuple(turns[:-1]))

    def test_item(self) -> Example:
        """A question whose reply is scored by its last number."""
        story = self.rng.random() < 0.5
        asked = self._framed(self.fill("stories" if story else "wordings"), story)
        task = "word problems" if story else "direct questions"
        return Example(asked.text, f"#### {asked.result}", task=task, turns=(Turn("user", asked.text),))

    def _any_question(self) -> Sum:
        """Direct questions are the shortest, and so teach the most for their time."""
        kind = self.rng.choices(["stories", "wordings", "expression", "zero"], [27, 57, 15, 1])[0]
        if kind == "zero":
            values = {"a": number(self.rng, self.rng.randint(1, 4)), "b": "0"}
            divisions = [line[8:] for line in lines("wordings") if line.startswith("a ÷ b | ")]
            pattern = self.rng.choice([self.rng.choice(divisions), self._asking("a ÷ b")])
            return Sum(self._filled(pattern, values), f"{values['a']} ÷ 0", _UNDEFINED)
        return self._framed(self.fill(kind), kind != "wordings")

    def _asking(self, expression: str) -> str:
        """A pattern that asks for the expression as it is written, in signs or in words."""
        rng = self.rng
        in_words = rng.random() < 0.2
        ways, gap = _WORDS if in_words else _SIGNS, " " * (in_words or rng.random() < 0.6)
        slots = _VARIABLE.sub(r"{\g<0>}", expression)
        written = re.sub(" (.) ", lambda sign: gap + rng.choice(ways[sign[1]]) + gap, slots)
        return self._deal("askings").replace("{}", written)

    def _framed(self, asked: Sum, seldom: bool) -> Sum:
        rng = self.rng
        text = asked.text
        if rng.random() < (0.06 if seldom else 0.35):
            text = self._filled(self._deal("framings"), {}).replace("{}", text)
        text = text.lower() if rng.random() < 0.1 else text
        return asked._replace(text=text.rstrip("?.") if rng.random() < 0.1 else text)

    def notes(self) -> tuple[str, list[tuple[int, int]]]:
        """Running text, and where its results stand in it. Nothing else of it is to be learned."""
        text, results = "", []
        while len(text) < _NOTES:
            stated = self.fill("statements")
            before, _, after = stated.text.partition("{r}")
            results.append((len(text + before.rstrip(" ")), len(text + before + stated.result) + 1))
            gap = self.rng.choice(["\n", "\n", "\n\n", " " if after.endswith(".") else "\n"])
            text += before + stated.result + after + gap
        return text, results

    def fill(self, name: str, earlier: str = "") -> Sum:
        """A file's next pattern or a new `expression`, with numbers. A story has none below 0, and few fractions."""
        if name == "expression":
            expression = re.sub(r"\?", lambda _: self.rng.choice("+-×÷"), self.rng.choice(_SHAPES))
            pattern = self._asking(expression)
        else:
            expression, _, pattern = self._deal(name).partition(" | ")
        told, sizes = name == "stories", _TOLD if name == "stories" else _ASKED
        for _ in range(200):
            values = self._values(expression, pattern, sizes, told) | ({"r": earlier} if earlier else {})
            formula = _VARIABLE.sub(lambda match, values=values: values[match[0]], expression)  # type: ignore[misc]
            with suppress(Unreadable):
                result = last_expression(formula, _LIMIT)
                text = result and (not told or result.value > 0) and spelled(result.value, result.operands, _LIMIT)
                if text:
                    return Sum(self._filled(pattern, values), formula, text[0])
        return self.fill(name, earlier)

    def _values(self, expression: str, pattern: str, sizes: dict[tuple[int, int], int], told: bool) -> dict[str, str]:
        rng, names = self.rng, sorted(set(_VARIABLE.findall(expression)) - {"r"})
        low, high = rng.choices(list(sizes), list(sizes.values()))[0]
        high = min(high, 6) if len(names) > 2 or "%" in expression else high
        grouped, signed = rng.random() < 0.3, not told and rng.random() < 0.2
        pointed = rng.random() < (0.03 if told else 0.3)
        values = {}
        for name in names:
            digits = rng.randint(min(low, high), high) if rng.random() < 0.75 else rng.randint(1, high)
            decimals = rng.randint(1, max(digits // 2, 2)) if pointed and rng.random() < 0.7 else 0
            priced = f"${{{name}}}" in pattern
            decimals = 2 * (rng.random() < 0.3) if priced else decimals
            negative = signed and not priced and rng.random() < 0.6
            digits = max(digits - decimals, int(rng.random() < 0.7), int(not decimals))
            values[name] = number(rng, digits, decimals=decimals, negative=negative, grouped=grouped)
        if (quotient := _QUOTIENT.match(expression)) and rng.random() < (0.85 if told else 0.5):
            divisor, times = values.get(quotient[2], quotient[2]), rng.randrange(2, 10 ** max(high // 2, 1) + 9)
            values[quotient[1]] = format(Decimal(plainly(divisor)) * times, ",f" if grouped else "f")
        # An irrelevant number must look like the others.
        return values | {name: number(rng, rng.randint(min(low, high), high), grouped=grouped) for name in "xy" * told}

    def _filled(self, pattern: str, values: dict[str, str]) -> str:
        rng = self.rng
        words = [*rng.sample(_NAMES.split(), 2), *rng.sample(_THINGS.split(), 2), *rng.sample(range(2, 60), 2)]
        slots = dict(zip(("name", "friend", "things", "others", "x", "y"), map(str, words), strict=True)) | values
        return _SLOT.sub(lambda match: slots.get(match[1], match[0]), pattern)

    def _deal(self, name: str) -> str:
        if not self._decks.get(name):
            every = lines(name, held_out=self._held_out)
            self._decks[name] = self.rng.sample(every, len(every))
        return self._decks[name].pop()
