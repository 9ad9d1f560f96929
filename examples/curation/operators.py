"""Operators are plain functions of a row."""

import re


def needs_carrying(row):
    """True keeps the row."""
    return sum(int(number) % 10 for number in re.findall(r"\d+", row["question"])) >= 10


def brevity(row, words=20):
    """A number is a stat, named after the function."""
    return max(0.0, 1 - len(row["response_text"].split()) / words)
