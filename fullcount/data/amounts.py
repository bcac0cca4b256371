"""Parses numbers as people write them: `$1,200.50`, `(12.50)`, `12,5 %`, `1.2K` or `80 kg`."""

import re
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fullcount.data.shapes import rows_by_shape
from fullcount.engine.kernels import buffers, numbers
from fullcount.engine.kernels.compiler import kernel
from fullcount.engine.kernels.numbers import COMMA, DOT, FRACTION, TEXT

_SIGN_OF_CODE = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "円": "¥", "INR": "₹"}
_CURRENCY_CODES = {
    *("AUD", "BRL", "CAD", "CHF", "CNY", "CZK", "DKK", "HKD", "HUF", "IDR", "KRW", "MXN", "NOK"),
    *("NZD", "PLN", "RUB", "SEK", "SGD", "TRY", "ZAR", "Fr", "Kč", "kr", "Rp", "Rs", "zł", "元"),
    *_SIGN_OF_CODE,
}
# Wherever these are used, a comma separates thousands.
POINT_CURRENCIES = ("$", "£", "¥", "₹")
_EXPONENTS = {"%": -2, "k": 3, "K": 3, "M": 6, "mn": 6, "B": 9, "bn": 9}
_ORDINALS = ("st", "nd", "rd", "th")
_LONGEST = 48
_AMOUNT = re.compile(
    r"(?P<before>[^\d]*?)(?P<digits>[.,]?\d(?:[\d.,' \u2019]*\d)?)(?P<after>[^\d]*(?:m[23])?)"
)
# How a spreadsheet's accounting format shows zero.
_ZERO_AMOUNT = re.compile(r"(?P<before>[^\d\s-]*) *(?P<digits>-) *(?P<after>[^\d\s-]*)")
_UNIT = re.compile(r"[°/]?[^\W\d_]+(?:[ /.][^\W\d_]+)?[23.]?|°")
_ZERO, _MINUS, _E = b"0-e"
# The longest suffix that `_write_digits` adds: "e-2".
_EXPONENT_BYTES = 3


class _Layout(NamedTuple):
    """What surrounds the digits of one shape of amount. `before` and `after` count bytes."""

    before: int
    after: int
    is_negative: bool
    exponent: int
    unit: str


def is_currency(unit: str) -> bool:
    is_sign = re.fullmatch(r"[A-Z]{0,2}\W", unit) and unicodedata.category(unit[-1]) == "Sc"
    return bool(is_sign) or unit in _CURRENCY_CODES


def is_amount(example: str) -> bool:
    """Whether it has the layout of one. Its digits may still be grouped wrongly."""
    return _layout(example) is not None


def _layout(example: str) -> _Layout | None:
    if len(example) > _LONGEST:
        return None
    if not (match := _AMOUNT.fullmatch(example) or _ZERO_AMOUNT.fullmatch(example)):
        return None
    signs = "".join(re.findall(r"[-+()]", f"{match['before']}{match['after']}"))
    before, after = (re.sub(r"[-+()]", "", match[side]).strip() for side in ("before", "after"))
    if (
        (before and not _currency(before))
        or signs not in ("", "+", "-", "()")
        or "+" in match["after"]
    ):
        return None
    before = _currency(before) or ""
    scale, _, rest = after.partition(" ")
    # In "12 K" the letter is a unit, unless the amount is money.
    is_scale = scale == "%" or match["after"].startswith(scale) or before or _currency(rest)
    is_code = re.fullmatch(r"\d{5,}[BM]", example)  # As an article's number.
    exponent = _EXPONENTS.get(scale, 0) if is_scale and not is_code else 0
    after = rest if exponent > 0 else "" if after in _ORDINALS else after
    if (unit := _currency(after) or _unit(after)) is None:
        return None
    unit = before if unit == before else before + unit
    if match["digits"] == "-" and not is_currency(unit):
        return None
    lengths = (
        len(example[: match.start("digits")].encode()),
        len(example[match.end(2) :].encode()),
    )
    return _Layout(*lengths, signs in ("-", "()"), exponent, unit)


def _currency(text: str) -> str | None:
    text = text.removesuffix(".")
    return _SIGN_OF_CODE.get(text, text) if is_currency(text) else None


def _unit(text: str) -> str | None:
    """The same for a word's singular and plural, in any case."""
    if text in ("", "%"):
        return text
    if not _UNIT.fullmatch(text):
        return None
    word = text.removesuffix(".").lower()
    return word.removesuffix("s") if len(word) > 2 else word


@dataclass(frozen=True)
class Amounts:
    """Text as amounts. Each row's digits are `data[starts[row]:ends[row]]`.

    Attributes:
        with_dot, with_comma: Each row's number flags under that decimal mark. 0 for a null.
        unit_numbers: Each row's position in `units`, which start with none.
    """

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    with_dot: np.ndarray
    with_comma: np.ndarray
    is_negative: np.ndarray
    exponents: np.ndarray
    unit_numbers: np.ndarray
    units: list[str]

    @classmethod
    def of(cls, text: pa.Array) -> "Amounts":
        """`text` has plain digits, and no value that is empty or padded."""
        (offsets, data), rows = buffers.binary_parts(text), len(text)
        starts, ends = offsets[:-1].astype(np.int64), offsets[1:].astype(np.int64)
        zeros = np.zeros((5, rows), np.int64)
        amounts = cls(data, starts, ends, zeros[0], zeros[1], zeros[2], zeros[3], zeros[4], [""])
        amounts._classify(np.flatnonzero(buffers.validity(text)))
        if len(others := np.flatnonzero(amounts.with_dot & amounts.with_comma & TEXT)):
            for part in rows_by_shape(text.take(others)):
                if layout := _layout(text[int(others[part[0]])].as_py()):
                    amounts._narrow(others[part], layout)
        return amounts

    def _classify(self, rows: np.ndarray) -> None:
        _classify(self.data, self.starts, self.ends, rows, self.with_dot, self.with_comma)

    def _narrow(self, rows: np.ndarray, layout: _Layout) -> None:
        self.starts[rows] += layout.before
        self.ends[rows] -= layout.after
        is_dash = self.data[self.starts[rows[0]]] == _MINUS
        self.ends[rows] -= is_dash  # No digits are written as zero.
        self.units.extend({layout.unit}.difference(self.units))
        self.unit_numbers[rows] = self.units.index(layout.unit)
        self.is_negative[rows], self.exponents[rows] = layout.is_negative, layout.exponent
        self._classify(rows)
        for flags in (self.with_dot, self.with_comma) if layout.exponent else ():
            flags[rows] |= FRACTION

    def flags(self, mark: str | None) -> tuple[np.ndarray, np.ndarray]:
        """Each row's flags, and whether it has a decimal comma.

        A row is read with `mark`, or with the other if only that one fits. Without a `mark`, a row
        that would have two values is TEXT.
        """
        fits_dot, fits_comma = (flags & TEXT == 0 for flags in (self.with_dot, self.with_comma))
        has_comma = fits_comma if mark == "," else ~fits_dot
        flags = np.where(has_comma, self.with_comma, self.with_dot)
        if mark is None:
            flags[fits_dot & fits_comma & (self.with_dot != self.with_comma)] = TEXT
        return flags, has_comma

    def digits(self, rows: np.ndarray, has_comma: np.ndarray) -> pa.Array:
        """The masked `rows` as Arrow parses numbers. The others are null."""
        size = int((self.ends - self.starts).sum()) + (2 + _EXPONENT_BYTES) * len(rows)
        digits, offsets = buffers.scratch(size, np.uint8), np.zeros(len(rows) + 1, np.int64)
        parts = self.data, self.starts, self.ends, self.is_negative, self.exponents
        _write_digits(*parts, rows, has_comma, digits, offsets)
        return buffers.binary_array(pa.large_string(), offsets, digits, rows)


@kernel
def _classify(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    rows: np.ndarray,
    with_dot: np.ndarray,
    with_comma: np.ndarray,
) -> None:
    for row in rows:
        start, end = starts[row], ends[row]
        flags = numbers.classify(data, start, end, DOT) if start < end else numbers.NUMBER
        with_dot[row] = with_comma[row] = flags
        if flags & (TEXT | numbers.DECIMAL_MARK | numbers.GROUPED):
            with_comma[row] = numbers.classify(data, start, end, COMMA)


@kernel
def _write_digits(
    data: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    is_negative: np.ndarray,
    exponents: np.ndarray,
    rows: np.ndarray,
    has_comma: np.ndarray,
    digits: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """The exponent is written out, since 12.3 / 100 is not the double nearest to 0.123."""
    cursor = 0
    for row in range(len(rows)):
        if rows[row] and starts[row] == ends[row]:
            digits[cursor] = _ZERO
            cursor += 1
        elif rows[row]:
            digits[cursor] = _MINUS
            mark = COMMA if has_comma[row] else DOT
            cursor += is_negative[row]
            cursor = numbers.normalize(data, starts[row], ends[row], mark, digits, cursor)
            if exponents[row]:
                digits[cursor], digits[cursor + 1] = _E, _MINUS
                cursor += 1 + (exponents[row] < 0)
                digits[cursor] = _ZERO + abs(exponents[row])
                cursor += 1
        offsets[row + 1] = cursor
