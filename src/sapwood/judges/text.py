"""The built-in judges that look at a reply's text and size: `exact`, `format` and `length`."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Annotated, Any

from annotated_types import Gt, MinLen

from sapwood.judges.extraction import accepted, after_thinking, marked, stated
from sapwood.judges.scores import UNPARSED


def exact(completion: str, answer: Any, *, ignore_case: bool = True) -> float:
    """1 if the reply, or the answer that it marks as final, is `answer` or one of a list of them.

    Spacing, quotes around the text and a full stop after it make no difference.
    """
    text = after_thinking(completion)
    final = marked(text, headings=False) or stated(text) or text
    given = {_normalised(candidate, ignore_case) for candidate in (text, final)} - {""}
    if not given:
        return UNPARSED
    return float(any(_normalised(gold, ignore_case) in given for gold in gold_texts(answer)))


def gold_texts(answer: Any) -> list[str]:
    """The accepted answers that `exact` can compare. It is an error if there is none."""
    texts = (str(one) for one in accepted(answer) if one is not None and not isinstance(one, dict | list))
    golds = [marked(text, headings=False) or text for text in texts if text.strip()]
    if not golds:
        raise ValueError(f"answer: exact needs text, a number or a list of them, not {answer!r:.60}.")
    return golds


def _normalised(text: str, ignore_case: bool) -> str:
    text = " ".join(unicodedata.normalize("NFC", text).split())
    text = text.removesuffix(".") or text
    if wrapped := re.fullmatch(r"""(\*\*|["'`])(.+)\1""", text):
        text = wrapped[2].removesuffix(".")
    return text.casefold() if ignore_case else text


def format(
    completion: str,
    *,
    tags: Annotated[Sequence[str], MinLen(1)] = ("think", "answer"),
    pattern: re.Pattern[str] | None = None,
    reward: float = 1.0,
    penalty: float = 0.0,
) -> float:
    """`reward` if the reply is one block of each of `tags`, in order and with nothing else, and otherwise `penalty`.

    A regular expression in `pattern` takes the place of the tags. It may match anywhere in the reply.
    """
    return reward if (_is_blocks(completion, tags) if pattern is None else re.search(pattern, completion)) else penalty


def without_pattern(completion: str, **options: Any) -> Any:
    """What `format` returns, or NotImplemented where that takes the user's pattern, whose time has no bound."""
    return NotImplemented if options.get("pattern") else format(completion, **options)


def _is_blocks(text: str, tags: Sequence[str]) -> bool:
    if any(text.count(f"<{tag}>") != 1 or text.count(f"</{tag}>") != 1 for tag in tags):
        return False
    for tag in tags:
        block, closed, text = text.partition(f"</{tag}>")
        if not (closed and block.lstrip().startswith(f"<{tag}>")):
            return False
    return not text.strip()


def length(completion_ids: Sequence[int], *, max_tokens: Annotated[int, Gt(0)] = 256, free_tokens: int = 0) -> float:
    """A penalty that is 0 up to `free_tokens` and falls in a straight line to -1 at `max_tokens`."""
    excess = len(completion_ids) - free_tokens
    return 0.0 if excess <= 0 else -min(1.0, excess / max(1, max_tokens - free_tokens))
