"""What the model has learned to say: the phrases whose share of its replies rose or fell most over the run.

It compares the run's first and last groups. Of a large run it reads a random sample, which is the same every time.
"""

import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from sqlite3 import Connection
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray
from pydantic import BaseModel

from sapwood.store.writing import TRAINING
from sapwood.viewer.text import LETTER, RECORD_IF_NEEDED, Texts

WINDOW_SHARE, FEWEST_GROUPS = 0.1, 16
"""Each end of the run is this share of its groups, but at least so many groups, and at most half."""
CHARACTERS, THOROUGH_CHARACTERS = 150_000, 3_000_000
"""How much text is read of each end."""
FEWEST_REPLIES = 48
"""So many always fit in that, since only the start and the end of a longer reply are read."""
SHORTEST_REPLY = 100
"""Fetching a reply costs as much as reading this many characters."""
LONGEST_PHRASE = 10
LEAST_CHANGE, STANDARD_ERRORS = 0.015, 3.0
"""A share must have changed by that much more than so many standard errors. Less is too often chance."""
FEWEST_HOLDERS, FEWEST_TASKS = 5, 3
MOST_LISTED = 25

_WORD = regex.compile(rf" ?(?:{LETTER}+(?:(?<=\d)[.,]\d{LETTER}*)*|\S)", regex.V1)
"""A word, a number or a sign, with the space before it."""

Integers = NDArray[np.int64]


class PhraseQuery(BaseModel):
    within: Literal["answer", "reasoning"] = "answer"
    thorough: bool = False


class _Reply(NamedTuple):
    group: int
    step: int
    reward: float | None
    text: str
    has_reasoning: bool
    is_shortened: bool


def changed_phrases(db: Connection, query: PhraseQuery) -> dict[str, Any]:
    """The phrases that `rose` and `fell`, and what was read of the two `ends` of the run."""
    ends = [_sample(db, draws, query) for draws in _ends(db)]
    if not (ends and all(replies for replies, _ in ends)):
        return {"ends": [], "rose": [], "fell": []}
    (early, _), (late, _) = ends
    corpus = _Corpus(early, late)
    changes = list(corpus.changes())
    return {
        "ends": [_describe(replies, is_all) for replies, is_all in ends],
        "has_reasoning": any(reply.has_reasoning for reply in corpus.replies),
        "rose": corpus.listed([change for change in changes if change.late > change.early]),
        "fell": corpus.listed([change for change in changes if change.late < change.early]),
    }


def _ends(db: Connection) -> list[range]:
    """The ids of the first and of the last draws from `data.train` that are done. Draws count from 0."""
    sampled = f"""SELECT id FROM groups WHERE eval_step = {TRAINING} AND id >= 0 AND state NOT IN ('running', 'paused')
    ORDER BY id"""
    first, last = db.execute(f"SELECT ({sampled} LIMIT 1), ({sampled} DESC LIMIT 1)").fetchone()
    if first == last:
        return []
    groups = last - first + 1
    size = min(max(round(WINDOW_SHARE * groups), FEWEST_GROUPS), groups // 2)
    return [range(first, first + size), range(last + 1 - size, last + 1)]


def _sample(db: Connection, draws: range, query: PhraseQuery) -> tuple[list[_Reply], bool]:
    """Replies to these draws, and whether they are all. One is taken of each group before a second of any."""
    room = THOROUGH_CHARACTERS if query.thorough else CHARACTERS
    half = room // FEWEST_REPLIES // 2
    replies: list[_Reply] = []
    groups = random.Random(0).sample(draws, min(len(draws), room // SHORTEST_REPLY))
    is_all = len(groups) == len(draws)
    for position in count():
        if not groups:
            break
        rows = (row for draw in groups for row in _reply_rows(db, draw, position))
        groups = []
        for draw, step, reward, response, record in rows:
            texts = Texts.of(response, record)
            text = getattr(texts, query.within)
            if is_shortened := len(text) > 2 * half:
                text = f"{text[:half]} {text[-half:]}"  # A sign for the gap would be counted as the model's.
            if (room := room - max(len(text), SHORTEST_REPLY, len(record or "") // 20)) < 0:
                return replies, False
            replies.append(_Reply(draw, step, reward, text, bool(texts.reasoning), is_shortened))
            groups.append(draw)
    return replies, is_all


def _reply_rows(db: Connection, draw: int, position: int) -> list[Any]:
    return db.execute(
        f"""SELECT id, last_step, reward, response, {RECORD_IF_NEEDED}
        FROM groups CROSS JOIN items USING (key) CROSS JOIN replies USING (key, position)
        WHERE eval_step = {TRAINING} AND id = ? AND position = ? AND state NOT IN ('running', 'paused')""",
        (draw, position),
    ).fetchall()


def _describe(replies: list[_Reply], is_all: bool) -> dict[str, Any]:
    steps = [reply.step for reply in replies]
    return {
        "step_from": min(steps),
        "step_to": max(steps),
        "replies": len(replies),
        "is_all": is_all,
        "is_shortened": any(reply.is_shortened for reply in replies),
    }


@dataclass
class _Change:
    """A phrase, and the shares of the early and the late replies that hold it."""

    starts: Integers
    """Where it stands among the corpus's words."""
    length: int
    early: float
    late: float

    @property
    def rank(self) -> float:
        """Of two phrases that changed about as much, the longer says more."""
        return abs(self.late - self.early) * (1 + 0.03 * self.length)


class _Corpus:
    """The words of all replies in one array, the early replies' first."""

    def __init__(self, early: list[_Reply], late: list[_Reply]) -> None:
        self.replies, self._early, self._late = early + late, len(early), len(late)
        by_reply = [_WORD.findall(" ".join(reply.text.split())) for reply in self.replies]
        self._words = [word for words in by_reply for word in words]
        self._reply_at = np.repeat(np.arange(len(by_reply)), [len(words) for words in by_reply])

    def changes(self) -> Iterator[_Change]:
        """The largest changes among phrases of each length. Only a phrase that several replies hold is lengthened."""
        spellings: dict[str, int] = defaultdict(count().__next__)
        spelt = np.fromiter(map(spellings.__getitem__, self._words), np.int64, len(self._words))
        # The space before a phrase's first word is no part of it.
        phrases = _numbered([word.lower().lstrip() for word in spellings])[spelt]
        next_word = _numbered([word.lower() for word in spellings])[spelt]
        starts, replies = np.arange(len(spelt)), len(self.replies)
        for length in range(1, LONGEST_PHRASE + 1):
            if not len(starts):
                return
            held, holder = np.divmod(_distinct(phrases * replies + self._reply_at[starts]), replies)
            holders = np.bincount(held)
            early = np.bincount(held, weights=holder < self._early)
            yield from self._largest(phrases, starts, length, early / self._early, (holders - early) / self._late)
            goes_on = (holders[phrases] >= FEWEST_HOLDERS) & (starts + length < len(spelt))
            starts, phrases = starts[goes_on], phrases[goes_on]
            in_one_reply = self._reply_at[starts] == self._reply_at[starts + length]
            starts, phrases = starts[in_one_reply], phrases[in_one_reply]
            phrases = np.unique(phrases * len(spellings) + next_word[starts + length], return_inverse=True)[1]

    def _largest(
        self, phrases: Integers, starts: Integers, length: int, early: NDArray[Any], late: NDArray[Any]
    ) -> Iterator[_Change]:
        """`early` and `late` are each phrase's shares. The test is that for two proportions."""
        pooled = (early * self._early + late * self._late) / len(self.replies)
        error = np.sqrt(pooled * (1 - pooled).clip(0) * (1 / self._early + 1 / self._late))
        is_common = np.rint(pooled * len(self.replies)) >= FEWEST_HOLDERS
        is_clear = is_common & (abs(late - early) > LEAST_CHANGE + STANDARD_ERRORS * error)
        for change in (late - early, early - late):
            candidates = np.flatnonzero(is_clear & (change > 0))
            for phrase in candidates[np.argsort(-change[candidates], kind="stable")[: 4 * MOST_LISTED]]:
                yield _Change(starts[phrases == phrase], length, float(early[phrase]), float(late[phrase]))

    def listed(self, changes: list[_Change]) -> list[dict[str, Any]]:
        """The largest, without those that mostly stand within a phrase that is listed already."""
        covered = np.zeros(len(self._words), bool)
        rows: list[dict[str, Any]] = []
        for change in sorted(changes, key=lambda change: change.rank, reverse=True):
            if len(rows) == MOST_LISTED:
                break
            places = change.starts[:, None] + np.arange(change.length)
            if covered[places].any(axis=1).mean() > 0.5:
                continue
            holders = set(self._reply_at[change.starts].tolist())
            # Replies to one task share its words, which says nothing of what was learned.
            if len({self.replies[index].group for index in holders}) >= FEWEST_TASKS:
                covered[places] = True
                rows.append(self._row(change, holders))
        return sorted(rows, key=lambda row: abs(row["late"] - row["early"]), reverse=True)

    def _row(self, change: _Change, holders: set[int]) -> dict[str, Any]:
        rewards: dict[bool, list[float]] = {True: [], False: []}
        for index, reply in enumerate(self.replies):
            if reply.reward is not None:
                rewards[index in holders].append(reply.reward)
        start = change.starts[-1]
        return {
            "text": "".join(self._words[start : start + change.length]).strip(),
            "early": change.early,
            "late": change.late,
            "reward": fmean(rewards[True]) if rewards[True] else None,
            "reward_without": fmean(rewards[False]) if rewards[False] else None,
        }


def _numbered(words: list[str]) -> Integers:
    """A number for each word, the same for equal ones."""
    numbers: dict[str, int] = defaultdict(count().__next__)
    return np.array([numbers[word] for word in words], np.int64)


def _distinct(values: Integers) -> Integers:
    """`np.unique` hashes integers, which takes several times as long as sorting them."""
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) != 0]
