"""Columns of dates and times. A moment gives its place in time, and its month, weekday and hour."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import date, datetime
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from numvalue.tabular.cells import MISSING, texts_of
from numvalue.tabular.columns.base import Column, Field, Oddities
from numvalue.tabular.columns.scale import Scale

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY, _YEAR, _TIME = (
    r"\d\d?(?:st|nd|rd|th|\.)?",
    r"(?:[12]\d{3}|9999)",
    r"(?P<time>(?:T|,? (?:at )?)\d\d?(?::\d\d| ?[ap]m).*)?",
)
# pandas would also take `May` or `3` for a date, and fill in the rest. These forms leave nothing to guess.
_NAMED = rf"(?:[a-z]{{3,9}},? )?(?:{_MONTH} {_DAY},?|(?:{_DAY} )?{_MONTH},?) {_YEAR}"
_CLEAR = re.compile(rf"(?:{_YEAR}(?:-\d\d|([-/.])\d\d?\1\d\d?)|{_NAMED}){_TIME}", re.IGNORECASE)
_DAY_AND_MONTH = re.compile(
    rf"(?P<first>\d\d?)(?P<gap>[-/.])(?P<second>\d\d?|{_MONTH})(?P=gap)(?P<year>{_YEAR}|\d\d){_TIME}", re.IGNORECASE
)
_DAY_SECONDS, _LEAST_SHARE = 86400, 0.9  # of the distinct cells that must be moments
_PARTS: dict[str, Callable[[pd.DatetimeIndex], Any]] = {
    "time": lambda times: (times - pd.Timestamp(0).as_unit("us")).total_seconds() / _DAY_SECONDS,
    "month": lambda times: times.month,
    "weekday": lambda times: times.day_of_week,
    "hour": lambda times: times.hour + times.minute / 60,
}


class Moment(Column):
    type: Literal["moment"] = "moment"
    scales: dict[Literal["time", "month", "weekday", "hour"], Scale] = {}  #: of the parts that vary in training
    zone: str | None = None  #: the commonest in training, on whose clock every moment is read
    day_first: bool | None = None  #: in `03/11/2022`, if training had such dates

    @classmethod
    def of(cls, name: str, cells: pd.Series, texts: list[str]) -> Self | None:
        """None unless nearly all cells are moments. The others are then refused."""
        filled = [text for text in dict.fromkeys(texts) if text.casefold() not in MISSING]
        orders = {_order(match) for match in map(_DAY_AND_MONTH.fullmatch, filled) if match and match[3].isdigit()}
        self = cls(name=name, day_first=(True in orders) if orders - {None} else None)
        known = sum(bool(_parsed(text, day_first=True) or _parsed(text, day_first=False)) for text in filled)
        if not known or known < _LEAST_SHARE * len(filled):
            return None
        zones = Counter(_zone(each) for each in self._moments(cells) if each is not None and each.tzinfo)
        self.zone = zones.most_common(1)[0][0] if zones else None
        times = self._times(cells)
        scales: Any = {part: Scale.of(np.asarray(of(times), float)) for part, of in _PARTS.items()}
        self.scales = {part: scale for part, scale in scales.items() if part == "time" or len(scale.knots) > 1}
        return self

    @property
    def kind(self) -> str:
        order = {None: "", True: ", day first", False: ", month first"}[self.day_first]
        return ("a date and time" if "hour" in self.scales else "a date") + f" in {self.zone}" * bool(self.zone) + order

    @property
    def fields(self) -> Sequence[Field]:
        return list(self.scales.values())

    def read(self, cells: pd.Series, odd: Oddities) -> list[np.ndarray]:
        times = self._times(cells)
        values = [np.asarray(_PARTS[part](times), float) for part in self.scales]
        self.scales["time"].noted(values[0], self.name, odd)
        return values

    def shown(self, cells: pd.Series) -> list[str]:
        return [
            "" if each is pd.NaT else f"{each.day_name()} {each:%Y-%m-%d}" + f" {each:%H:%M}" * ("hour" in self.scales)
            for each in self._times(cells)
        ]

    def _times(self, cells: pd.Series) -> pd.DatetimeIndex:
        """On the training rows' clock. A moment without a zone is taken to be on it."""
        moments = self._moments(cells)
        for at, each in enumerate(moments):
            if each is not None and each.tzinfo:
                if self.zone is None:
                    raise self.refusal(cells, at, "but training had no time zone. Give the local time without one.")
                moments[at] = each.tz_convert(self.zone).tz_localize(None)
        return pd.DatetimeIndex(np.array([each and each.to_datetime64() for each in moments], "datetime64[us]"))

    def _moments(self, cells: pd.Series) -> list[Any]:
        """A `Timestamp` for each cell, or None for a missing one."""
        moments, parsed = list[Any](), dict[str, Any]()
        for at, (cell, text) in enumerate(zip(cells.tolist(), texts_of(cells), strict=True)):
            if text and isinstance(cell, date):
                moments.append(pd.Timestamp(cell))
                continue
            if text not in parsed:
                parsed[text] = None if text.casefold() in MISSING else self._moment(text, cells, at)
            moments.append(parsed[text])
        return moments

    def _moment(self, text: str, cells: pd.Series, at: int) -> pd.Timestamp:
        day_first = self.day_first
        if day_first is None and (match := _DAY_AND_MONTH.fullmatch(text)):
            day_first = _order(match)
            if day_first is None and int(match["first"]) != int(match["second"]):
                raise self.refusal(cells, at, "and nothing tells its day from its month. Write it like 2022-11-03.")
        if (moment := _parsed(text, bool(day_first))) is None:
            raise self.refusal(cells, at, "which is not a date like its others. Write 2022-11-03, or leave it empty.")
        return moment


def _order(match: re.Match[str]) -> bool | None:
    """Whether the day is first, if the date itself tells. It always is before a month's name or a dot."""
    if match["gap"] == "." or not match["second"].isdigit() or int(match["first"]) > 12:
        return True
    return False if int(match["second"]) > 12 else None


def _parsed(text: str, day_first: bool) -> pd.Timestamp | None:
    try:
        if match := _DAY_AND_MONTH.fullmatch(text):
            first, gap, second, year, time = match.groups("")
            if len(year) == 2 and second.isdigit() and (gap == "-" or (gap == "." and len(first + second) < 4)):
                return None  # a size such as 10-20-10, or a version such as 1.2.10
            month = "%m" if second.isdigit() else "%b"
            form = f"%d {month}" if day_first or month == "%b" else "%m %d"
            day = datetime.strptime(f"{first} {second[:3]} {year}", f"{form} {'%Y' if len(year) == 4 else '%y'}")
            text = f"{day:%Y-%m-%d}{time}"
        elif not _CLEAR.fullmatch(text):
            return None
        with warnings.catch_warnings(action="error"):  # an older pandas drops a zone that it does not know
            return pd.Timestamp(text)
    except (ValueError, OverflowError, Warning):
        return None


def _zone(moment: pd.Timestamp) -> str:
    """Its name, or else its distance from UTC."""
    name = getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)
    return name or "UTC" + re.sub(r"(...)(..).*", r"\1:\2", moment.strftime("%z"))
