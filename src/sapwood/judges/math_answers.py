"""The `math` judge. A reply is held to one final answer, so offering several gains nothing."""

import logging
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

from sapwood.judges.extraction import accepted, after_thinking, marked, stated
from sapwood.judges.numerals import Number, count_numbers, only_number, results
from sapwood.judges.scores import UNPARSED

Answer = Number | str
"""A plain number, or the text of an expression."""

_FORMULA = re.compile(
    r"\$\$([^$]++)\$\$|\$(?! )([^$\n]++)(?<! )\$(?!\d)|\\\(((?:(?!\\[()]).)++)\\\)|\\\[((?:(?!\\[][]).)++)\\\]",
    re.DOTALL,
)
_WORD = re.compile(r"(?<![\\A-Za-z\d])(?!(?:sqrt|sin|cos|tan|log|exp)\b)[A-Za-z]{3}")
_TEXT_BLOCK = re.compile(r"\\(?:text\w{0,2}|mathrm|mbox|begin|end|operatorname)\{[^{}]*+\}")
_ARITHMETIC = re.compile(r"[\d)}] *+(?:[-+*/×÷]|\\times|\\cdot|\\div)(?! *+10\^)")
_SYMBOLIC = re.compile(r"\\[a-z]|\^|sqrt")
_FACTORIAL = re.compile(r"\$?\d+!\$?")
_FINISHED_SENTENCES = re.compile(r".*(?:\n|[.!?](?=\s))", re.DOTALL)


def math(completion: str, answer: Any, finish_reason: str | None = None, *, strict: bool = False) -> float:
    """1 if the reply's final answer equals `answer`, or one of a list of them, and otherwise 0.

    With `strict`, only an answer in `\\boxed{}`, in `<answer>` tags or after `####` counts.
    """
    return _grade(completion, answer, finish_reason, strict, _same_expression)


def without_algebra(completion: str, answer: Any, finish_reason: str | None = None, *, strict: bool = False) -> Any:
    """What `math` returns, or NotImplemented where that takes SymPy, whose time has no bound."""
    return _grade(completion, answer, finish_reason, strict, lambda gold, given: NotImplemented)


def gold_answers(answer: Any) -> list[Answer]:
    """The accepted answers that `math` can compare. It is an error if there is none."""
    golds = [gold for one in accepted(answer) if (gold := _gold(one))]
    if not golds:
        raise ValueError(
            f"answer: math finds no number or expression in {answer!r:.60}. "
            "Give just the final answer, or put it after #### or in \\boxed{}. For words, use the exact judge."
        )
    return golds


def _grade(
    completion: str, answer: Any, finish_reason: str | None, strict: bool, algebra: Callable[[str, str], Any]
) -> Any:
    golds = gold_answers(answer)
    text = after_thinking(completion)
    # The right side of an equation, or a factorial's number, is not all of such an answer.
    whole = any(isinstance(gold, str) and ("=" in gold or "!" in gold) for gold in golds)
    if (mark := marked(text)) is not None:
        given: Answer | None = _number_or_expression(mark, whole)
    elif strict:
        return UNPARSED
    else:
        given = _unmarked(text, finish_reason == "length", all(isinstance(gold, str) for gold in golds), whole)
    if not given:
        return UNPARSED
    undecided = []
    for gold in golds:
        if isinstance(gold, Number) and isinstance(given, Number):
            if given.matches(gold):
                return 1.0
        elif gold == given:
            return 1.0
        elif not (isinstance(gold, Number) and isinstance(given, str) and _is_unworked(given, gold)):
            undecided.append(gold)
    for gold in undecided:
        if (same := algebra(_latex(gold), _latex(given))) is not False:
            return 1.0 if same is True else same
    return 0.0


def _gold(answer: Any) -> Answer | None:
    if isinstance(answer, bool) or not isinstance(answer, str | int | float | Decimal | Fraction):
        return None
    text = str(answer).strip()
    if text.isdecimal() and len(text) < 100:
        return Number((Fraction(int(text)),))
    if (mark := marked(text, headings=False)) is None and _is_prose(text):
        mark = stated(text)
    text = mark or text
    gold = (not _FACTORIAL.fullmatch(text) and only_number(text)) or _without_delimiters(text)
    if isinstance(gold, Number) or not _is_prose(gold):
        return gold if isinstance(gold, Number) or any(map(str.isalnum, gold)) else None
    formulas = list(_FORMULA.finditer(gold))
    if len(formulas) == 1:
        return _number_or_expression(_without_delimiters(formulas[0][0]))
    return next(results(gold), None) if count_numbers(gold) == 1 else None


def _unmarked(text: str, cut_off: bool, symbolic: bool, whole: bool) -> Answer | None:
    if statement := stated(text):
        if formula := _formula(statement, symbolic, whole):
            return formula
        if numbers := list(results(statement.rpartition("=")[2])):
            return numbers[-1]
    if formula := _formula(text, symbolic, whole):
        return formula
    # A sentence that the length limit cut short may have only begun to restate the question.
    finished = _FINISHED_SENTENCES.match(text + " ") if cut_off else None
    if finished and not re.search(r"=|\bis\b", text[finished.end() :]):
        for number in results(finished[0]):
            return number
    return next(results(text), None)


def _formula(text: str, symbolic: bool, whole: bool) -> Answer | None:
    """The formula that a passage ends on, unless plain numbers can settle the matter."""
    formulas = list(_FORMULA.finditer(text))
    if formulas and not any(map(str.isdigit, text[formulas[-1].end() :])):
        text = formulas[-1][0]
    elif _is_prose(text):
        text = re.split(r"=|\bis\b", text)[-1]
    if _is_prose(text) or not (symbolic or _SYMBOLIC.search(text.rpartition("=")[2])):
        return None
    return _number_or_expression(text, whole)


def _number_or_expression(text: str, whole: bool = False) -> Answer:
    text = _without_delimiters(text)
    if whole and ("=" in text or "!" in text) and not _is_prose(text):
        return text
    left, _, right = text.rpartition("=")
    one_equation = not re.search(r",\s|\bor\b|\band\b|[<>!]$", left)
    if one_equation and (number := only_number(right)):
        return number
    if _is_prose(text) and len(numbers := list(results(text))) == 1 and numbers[0]:
        return numbers[0]
    return text


def _without_delimiters(text: str) -> str:
    text = text.strip().removesuffix(".")
    formula = _FORMULA.fullmatch(text)
    return "".join(formula.groups("")).strip() if formula else text


def _is_prose(text: str) -> bool:
    return bool(_WORD.search(_TEXT_BLOCK.sub("", text)))


def _is_unworked(given: str, gold: Number) -> bool:
    """Whether `given` is a sum like 59 + 63, or a list, where the task asks for a number."""
    return bool(_ARITHMETIC.search(given.rpartition("=")[2]) or re.search(r",\s|\bor\b", given) or not gold.readings)


def _latex(answer: Answer) -> str:
    if isinstance(answer, str):
        return answer
    value = answer.readings[-1] if answer.readings else Fraction(10) ** 4000
    if answer.is_division:
        return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
    return str(value) if value.denominator == 1 else f"{Decimal(value.numerator) / value.denominator:f}"


def _same_expression(gold: str, given: str) -> float | bool:
    from math_verify import verify

    if not (parsed := _parse(given)):
        return UNPARSED
    return bool(verify(_parse(gold), parsed, timeout_seconds=None))


@lru_cache(maxsize=1024)
def _parse(expression: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    # Math-Verify's own time limit would turn a slow comparison into a 0, and it warns when left without one.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    expression = re.sub(r"(?<!\\)sqrt\(([^()]*)\)", r"\\sqrt{\1}", expression.replace("**", "^"))
    return parse(rf"\boxed{{{expression}}}", [LatexExtractionConfig()], parsing_timeout=None)
