"""Finding the Python in a reply, and in the prompt that it continues. Nothing is run."""

import ast
import re
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

FENCE = re.compile(r"(?<!`)`{3,}+(?=[ \t]*+[\w+#-]*+[ \t]*+$)", re.MULTILINE)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)


@lru_cache(maxsize=16)
def parse(source: str) -> list[ast.stmt] | None:
    """The statements of a valid program. They are shared between callers, so leave them unchanged."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            compile(tree, "", "exec")  # The parser alone accepts a `return` outside a function.
        return tree.body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _pieces(reply: str) -> list[str]:
    """The parts of a reply that may be code: its Python blocks, or else the text itself."""
    if parse(reply) is not None:
        return [reply]
    answer = reply.rpartition("</think>")[2].replace("\r\n", "\n")
    before, *rest = FENCE.split(answer)
    blocks = [block.partition("\n") for block in rest[::2]]
    python = [text for language, _, text in blocks if language.strip().lower().startswith("py")]
    plain = [text for language, _, text in blocks if not language.strip()]
    # A reply that goes on with its prompt's block has its code before the first fence.
    statements = parse(before) or (parse(_as_body("def f():", before)) if before.count("\n") else None) or []
    if blocks and not blocks[0][0].strip() and any(isinstance(node, DEFINITIONS) for node in statements):
        return [before]
    return python or plain or [answer]


def find_program(reply: str) -> list[str]:
    """The last piece that is a valid program, if any is."""
    pieces = [textwrap.dedent(piece) for piece in _pieces(reply)]
    return [piece for piece in pieces if parse(piece)][-1:]


def _as_body(opening: str, body: str) -> str:
    return f"{opening.rstrip()}\n{body}"


def find_solution(reply: str, prompt: str | Sequence[Mapping[str, Any]] | None, entry_point: str | None) -> list[str]:
    """The sources that make up the solution, with the prompt's imports and helpers. Empty if there is no code."""
    opening = find_opening(prompt)
    pieces = _pieces(reply)
    parsed = [
        (text, parse(text) or []) for piece in pieces for text in [piece if parse(piece) else textwrap.dedent(piece)]
    ]
    defined = {node.name for _, statements in parsed for node in statements if isinstance(node, DEFINITIONS)}
    indented = pieces[0].lstrip("\n").startswith((" ", "\t"))
    if opening and pieces[0].strip() and entry_point not in defined and (indented or not defined):
        # The reply may have lost the indentation of its first line, or of all of them.
        bodies = [pieces[0], f"    {pieces[0].lstrip()}", textwrap.indent(pieces[0], "    ")]
        for source in [*(_as_body(opening, body) for body in bodies), opening + reply]:
            if parse(source):
                return [source]
    # Blocks that only show the code in use are left out. Of two definitions, the later one wins.
    kept = [
        text
        for text, statements in parsed
        if any(isinstance(node, DEFINITIONS) for node in statements)
        or (statements and all(isinstance(node, IMPORTS) for node in statements))
    ] or [text for text, statements in parsed if statements][:1]
    given = statements_of(opening)
    context = [
        ast.unparse(node) for node in given if isinstance(node, (*DEFINITIONS, *IMPORTS, ast.Assign, ast.AnnAssign))
    ]
    return [*context, *kept] if kept else []


def find_opening(prompt: str | Sequence[Mapping[str, Any]] | None) -> str:
    """The code with which the prompt leaves off, if it defines anything."""
    if prompt and not isinstance(prompt, str):
        prompt = next(
            (str(message.get("content")) for message in reversed(prompt) if message.get("role") == "user"), ""
        )
    text = str(prompt or "")
    for piece in [text, *reversed(_pieces(text))]:
        if any(isinstance(node, DEFINITIONS) for node in statements_of(piece)):
            return piece
    return ""


def statements_of(source: str) -> list[ast.stmt]:
    """Its last definition may still lack a body."""
    return parse(source) or parse(_as_body(source, "    pass")) or []
