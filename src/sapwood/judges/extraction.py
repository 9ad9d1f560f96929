"""Finding the answer that a text marks as its final one. Every search takes time linear in the text."""

import re
from typing import Any

_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s?\{|\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s,;$]|\\[()\[\], ]|\\q?quad|\\text\{|\}|or|and|maybe)*+")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*+([^\n]+)")
_HEADING = re.compile(r"\**(?:\d+[.)] \**)?[A-Za-z]{2}")
_STATEMENT = re.compile(r"(?i:\banswer\**+(?: is\b:?| ?[:=]))|^A:", re.MULTILINE)
_SENTENCE_END = re.compile(r"\n|[.!?](?=\s|$)")


def accepted(answer: Any) -> list[Any]:
    """A row's answer as the list of those that count as right."""
    if hasattr(answer, "tolist"):
        answer = answer.tolist()
    return list(answer) if isinstance(answer, list | tuple | set) else [answer]


def after_thinking(text: str) -> str:
    """The text outside the reasoning block. Reasoning that never ends has given no answer."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def marked(text: str, headings: bool = True) -> str | None:
    """What stands in the last `<answer>` block, `\\boxed{}` or `####` line.

    With `headings`, a `####` line that starts with a word is taken for Markdown.
    """
    before, closed, _ = text.rpartition("</answer>")
    if closed and "<answer>" in before:
        inside = before.rpartition("<answer>")[2]
        return marked(inside, headings) or inside.strip()
    marks = [(-1, None), *_last_boxes(text)]
    if "####" in text:
        lines = (line for line in _HASHES.finditer(text) if not (headings and _HEADING.match(line[1])))
        marks += [(line.start(), line[1].strip()) for line in lines]
    return max(marks, key=lambda mark: mark[0])[1]


def stated(text: str) -> str | None:
    """The rest of the sentence after the last "the answer is", "Answer:" or "A:"."""
    statements = list(_STATEMENT.finditer(text))
    if not statements:
        return None
    return _SENTENCE_END.split(text[statements[-1].end() :].lstrip(" *\r\n"), maxsplit=1)[0].strip(" *\r")


def _last_boxes(text: str) -> list[tuple[int, str | None]]:
    """The last box and where it starts. Boxes side by side are one answer, a list, so hedging gains nothing."""
    if "\\boxed" not in text and "\\fbox" not in text:
        return []
    opened: list[re.Match[str]] = []
    boxes: list[tuple[int, int, int]] = []
    for token in _BOX_OR_BRACE.finditer(text):
        if token[0] == "}" and opened:
            if (opener := opened.pop())[0] != "{":
                boxes.append((opener.start(), opener.end(), token.start()))
        elif token[0].endswith("{") and token[0] != "\\{":
            opened.append(token)
    if not boxes:
        return []
    run = [boxes.pop()]
    while boxes and boxes[-1][2] < run[-1][0] and _BETWEEN_BOXES.fullmatch(text, boxes[-1][2], run[-1][0]):
        run.append(boxes.pop())
    return [(run[-1][0], ", ".join(dict.fromkeys(text[start:end].strip() for _, start, end in reversed(run))))]
