"""Numbers as people write them, and which number of a passage is its result."""

import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

MAX_DIGITS = 4000
_POWERS_OF_TEN = {"%": -2, "percent": -2, "thousand": 3, "million": 6, "billion": 9}
_NUMBER = re.compile(
    r"""(?:(?<![\w)\]}%])(?P<minus>-))?[$€£¥₹]?
    (?<![A-Za-z\d_])(?P<digits>(?:[1-9]\d{0,2}(?:,\d{3})++(?!\d)|\d++)(?:\.\d++)?|(?<!\.)\.\d++)
    (?P<exponent>[eE][-+]?\d{1,3}(?!\d))?
    (?:/(?P<divisor>[1-9]\d{0,99}+)(?!\d|[.,]\d))?
    (?:\ ?(?P<scale>%|percent\b|thousand\b|million\b|billion\b))?""",
    re.VERBOSE,
)
_DECORATION = re.compile(r"<<[^<>\n]*+>>|\*\*(?!\d)|(?<![\d)])\*\*|\\[!,]|\\(?=[$%])|\^\{?\\circ\}?|°")
_WRAPPED = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*+)\}(?:\^\d)?")
# Letters that touch a number are variables, as in 2xy, unless they are a word or a common abbreviation.
_VARIABLES = r"(?!(?i:[cmk]m|[km]g|ml|ft|in|lbs?|oz|hrs?|min|sec|mph|usd|st|nd|rd|th|[ap]m)\b)[A-Za-z]{2,3}\b"
_UNITS = re.compile(
    rf"(?!{_VARIABLES})" r"(?: *+(?!pi\b|sqrt|or\b)(?:[A-Za-z]{2,}+|(?<= )[mgshlLCFK]\b)[/²³]?+)*+[\s$.!]*+"
)
_OPERATOR = re.compile(r"[ $()]*+(?:[-+*/×÷·^x]|:(?! )|\*\*|\\times|\\cdot|\\div|plus|minus|times|and|\}\{)[ $({]*+")
_OPERAND_BEFORE = re.compile(r"(?:[+×÷^√{]|sqrt\(|\bnot|n't) ?$")
_OPERAND_AFTER = re.compile(r" ?(?:[+×÷^]|\\?pi\b|π|\\sqrt)|[xyz]+\b| ?[-*/] ?$")
_LISTED = re.compile(
    r"(?:[\s,;|?*•-]|\. |and)*+|[^.\n=]{0,20}\b(?:or|maybe|perhaps)\b[^.\n=]{0,12}|\.\s+Or\b.{0,12}| to "
)
_RESULT_BEFORE = re.compile(r"= ?$")


class Number(NamedTuple):
    readings: tuple[Fraction, ...]
    """The value as written and, for "25%" or "3 million", what it comes to."""
    is_division: bool = False

    def matches(self, gold: "Number") -> bool:
        if self.is_division and not gold.is_division and gold.readings[0].denominator == 1:
            return False  # 244/2 restates a sum whose result is 122
        if len(self.readings) == len(gold.readings):
            return _close(self.readings[-1], gold.readings[-1])
        return any(_close(mine, theirs) for mine in self.readings for theirs in gold.readings)


def _close(first: Fraction, second: Fraction) -> bool:
    """Whole numbers must be equal. Others may be rounded to six places, as 1/3 is to 0.333333."""
    if first.denominator == 1 or second.denominator == 1:
        return first == second
    return abs(first - second) < min(Fraction(1, 10**6), abs(second) / 10**4)


def undecorated(text: str) -> str:
    """Without bold type, LaTeX's spacing and text commands, degree signs and calculator notes."""
    return _WRAPPED.sub(r" \1", _DECORATION.sub("", text)).replace("{,}", ",").replace("−", "-").replace("$-", "-")


def _read(found: re.Match[str]) -> Number:
    if len(found["digits"]) > MAX_DIGITS:
        return Number(())
    written = Decimal((found["minus"] or "") + found["digits"].replace(",", "") + (found["exponent"] or ""))
    value = Fraction(written) / int(found["divisor"]) if found["divisor"] else Fraction(written)
    scaled = [value * Fraction(10) ** _POWERS_OF_TEN[found["scale"]]] if found["scale"] else []
    return Number((value, *scaled), bool(found["divisor"]))


def only_number(text: str) -> Number | None:
    """The number that `text` is, if it holds nothing else but a currency or a unit."""
    text = undecorated(text).strip().lstrip("$ ")
    found = _NUMBER.match(text)
    return _read(found) if found and _UNITS.fullmatch(text, found.end()) else None


def count_numbers(text: str) -> int:
    return len(_NUMBER.findall(text))


def results(text: str) -> Iterator[Number | None]:
    """The numbers of a passage that are not operands, from last to first. A list of different numbers is a None."""
    text = undecorated(text)
    found = list(_NUMBER.finditer(text))

    def gap(index: int) -> str:
        """What lies between a number and the next, if they are near each other."""
        between = text[found[index].end() : found[index + 1].start()] if 0 <= index < len(found) - 1 else "none"
        return between if len(between) <= 40 else "none"

    def is_operand(index: int) -> bool:
        if any(_OPERATOR.fullmatch(gap(side)) for side in (index - 1, index)):
            return True
        return _follows(_OPERAND_BEFORE, found[index]) or bool(_OPERAND_AFTER.match(text, found[index].end()))

    def is_listed(index: int) -> bool:
        """Whether the number after this one is offered beside it. After an equation, a new sentence is no offer."""
        new_sentence = "\n" in gap(index) or gap(index) == ". "
        return bool(_LISTED.fullmatch(gap(index))) and not (new_sentence and _follows(_RESULT_BEFORE, found[index]))

    index = len(found)
    while (index := index - 1) >= 0:
        if is_operand(index):
            continue
        number, differ = _read(found[index]), False
        ends_in_pair = gap(index) == ", " and gap(index + 1) == " and "  # 1, 2 and 3
        while is_listed(index - 1) and not is_operand(index - 1):
            index -= 1
            if not differ and found[index][0] != found[index + 1][0]:
                differ = _read(found[index]).readings[-1:] != number.readings[-1:]
        yield None if differ or ends_in_pair else number


def _follows(pattern: re.Pattern[str], number: re.Match[str]) -> bool:
    return bool(pattern.search(number.string, max(0, number.start() - 8), number.start()))
