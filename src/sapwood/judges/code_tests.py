"""The `code` judge: run a reply's Python against tests, in a sandbox."""

import ast
import asyncio
import json
import re
import reprlib
import secrets
import shlex
import sys
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

from pydantic import PositiveFloat

from sapwood.errors import DataError
from sapwood.judges.processes import CORES
from sapwood.judges.scores import UNPARSED
from sapwood.sandbox import Sandbox, SandboxConfig, SandboxError

MAX_REPLY_CHARACTERS = 200_000
FENCE = re.compile(r"(?<!`)`{3,}+(?=[ \t]*+[\w+#-]*+[ \t]*+$)", re.MULTILINE)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
LAYOUTS = 'Give Python source, a list of statements, or a list of {"input": ..., "output": ...} texts.'

# Prints the proof, which comes first on stdin, only once every source has run to its end. Meanwhile stdin is erased
# and the proof is held on the interpreter's stack alone: no variable, frame or file shows it to the reply.
HARNESS = """
import builtins, itertools, json, os, sys

def honest(value):
    if type(value) in (list, tuple, dict):
        for inner in value.values() if type(value) is dict else value:
            honest(inner)
    elif type(value) not in (int, float, str, bool):
        try:
            equals_everything = (value == object()) is True
        except Exception:
            equals_everything = False
        assert not equals_everything
    return value

builtins.__honest__ = honest

def refuse_tracing(event, arguments):
    if event in ("sys.settrace", "sys.setprofile", "sys.monitoring.register_callback"):
        raise RuntimeError("a tracer could skip the tests")

def run():
    steps = tuple(compile(source, "solution.py", "exec") for source in json.loads(sys.stdin.buffer.read()))
    os.truncate("/proc/self/fd/0", 0)
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nothing, stream)
    sys.modules["solution"] = type(sys)("solution")
    sys.addaudithook(refuse_tracing)
    any(map(exec, steps, itertools.repeat(vars(sys.modules["solution"]))))

leave, status = os._exit, 1
try:
    os.write(os.dup(1), (os.read(0, 32), run())[0])
    status = 0
finally:
    leave(status)
"""
UNITTEST = """
import unittest
__result__ = unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase({case}))
assert __result__.wasSuccessful() and ({may_skip} or not __result__.skipped)
"""
PRINT_MISSING = "import importlib.util as u, sys; print(*(name for name in sys.argv[1:] if not u.find_spec(name)))"

# With more programs than cores, a correct one could run out of time while it waits for its turn.
_cores: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


async def code(
    completion: str,
    test: str | Sequence[Any] | Mapping[str, Any],
    prompt: str | Sequence[Mapping[str, Any]] | None = None,
    entry_point: str | None = None,
    *,
    timeout: PositiveFloat = 10.0,
    limits: SandboxConfig | dict[str, Any] | None = None,
) -> float:
    """1 if the reply's code passes every test, else 0. Raises if the tests are unusable or the sandbox is broken.

    `test` is Python source or cases of stdin and expected output. `timeout` is for all the source, or for one case.
    `limits` are the sandbox's settings.
    """
    source, cases = _read_tests(test)
    tests = [] if cases else _test_sources(source, entry_point)
    if len(completion) > MAX_REPLY_CHARACTERS:
        return UNPARSED
    solution = _program(completion) if cases else _solution(completion, prompt, entry_point)
    if not solution:
        return UNPARSED
    longest = max((len(expected.encode(errors="replace")) for _, expected in cases), default=0)
    settings: dict[str, Any] = dict(limits or {}) | {"output_bytes": 2 * longest + 10_000}
    loop = asyncio.get_running_loop()
    async with _cores.setdefault(loop, asyncio.Semaphore(CORES)), Sandbox(**settings) as box:
        # Tried before the reply runs, so that no reply can turn its failure into a missing score.
        if (trial := await box.run("python3 -I -S -c pass")).exit_code:
            raise SandboxError(f"The code judge needs python3 in the sandbox (apt-get install python3): {trial.stderr}")
        if cases:
            return float(await _passes_cases(box, solution[0], cases, timeout))
        await _check_imports(box, _statements(source) + _statements(_opening(prompt)))
        return float(await _runs_to_the_end(box, [*solution, *tests], timeout))


def check_tests(test: Any, entry_point: str | None = None) -> None:
    """Raise DataError if a row's tests are unusable. Nothing is run."""
    source, cases = _read_tests(test)
    if not cases:
        _test_sources(source, entry_point)


async def _check_imports(box: Sandbox, statements: list[ast.stmt]) -> None:
    """A package that the row itself needs, and the sandbox lacks, would fail every reply."""
    modules = [alias.name for node in statements if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in statements if isinstance(node, ast.ImportFrom) and node.module]
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"solution"}
    command = shlex.join(["python3", "-c", PRINT_MISSING, *packages])
    if packages and (missing := (await box.run(command)).stdout.split()):
        raise SandboxError(
            f"The row imports {', '.join(sorted(missing))}, which the sandbox's python3 lacks. Install it for the "
            "system's Python, or name an environment that has it in the judge's limits.read_only and limits.env."
        )


async def _runs_to_the_end(box: Sandbox, sources: list[str], timeout: float) -> bool:
    proof = secrets.token_hex(16)
    result = await box.run(f"python3 -c {shlex.quote(HARNESS)}", timeout, stdin=proof + json.dumps(sources))
    return result.exit_code == 0 and result.stdout == proof


async def _passes_cases(box: Sandbox, program: str, cases: list[tuple[str, str]], timeout: float) -> bool:
    await box.write("main.py", program)
    for stdin, expected in cases:  # The expected output never enters the sandbox.
        result = await box.run("python3 main.py 2> /dev/null", timeout, stdin=stdin)
        if result.exit_code or result.truncated or _lines(result.stdout) != _lines(expected):
            return False
    return True


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().splitlines()]


def _parse(source: str) -> list[ast.stmt] | None:
    """The statements of a valid program. Nothing is run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            compile(tree, "", "exec")  # The parser alone accepts a `return` outside a function.
        return tree.body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _read_tests(test: Any) -> tuple[str, list[tuple[str, str]]]:
    """Either source, or cases of stdin and expected output."""
    if isinstance(test, str):
        try:
            test = json.loads(test)  # A CSV file can hold a list only as text.
        except ValueError:
            return test, []
    if isinstance(test, Mapping):
        inputs, outputs = test.get("inputs"), test.get("outputs")
        if isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs):
            if test.get("fn_name"):
                raise DataError(f"test: cases with fn_name are not supported. {LAYOUTS}")
            test = [{"input": given, "output": expected} for given, expected in zip(inputs, outputs)]
        else:
            test = [test]
    if isinstance(test, list | tuple) and test:
        if all(isinstance(statement, str) for statement in test):
            return "\n".join(test), []
        if all(
            isinstance(case, Mapping) and type(case.get("input")) is type(case.get("output")) is str for case in test
        ):
            return "", [(case["input"], case["output"]) for case in test]
    raise DataError(f"test: {reprlib.repr(test)} is not a set of tests. {LAYOUTS}")


class _Guard(ast.NodeTransformer):
    """Makes comparisons refuse an object that equals everything, and leaves running unittest's cases to the judge."""

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left, *node.comparators = map(_honest, (node.left, *node.comparators))
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if (name := ast.unparse(node.func)) == "unittest.main":
            return ast.Constant(None)
        self.generic_visit(node)
        if re.search(r"\.assert\w*Equal$", name):
            node.args = list(map(_honest, node.args))
        return node


def _honest(side: ast.expr) -> ast.expr:
    return side if isinstance(side, ast.Constant | ast.Starred) else ast.Call(ast.Name("__honest__"), [side], [])


def _test_sources(source: str, entry_point: str | None) -> list[str]:
    """The tests, followed by calls of those that are only defined."""
    statements = _parse(source)
    if statements is None:
        raise DataError(f"test: {reprlib.repr(source)} is not valid Python. {LAYOUTS}")
    if entry_point and not (isinstance(entry_point, str) and _parse(entry_point)):
        raise DataError(f"entry_point: {entry_point!r} is not valid Python. Give the name of the function under test.")
    tree = ast.Module(statements, [])
    called = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    calls = []
    is_case: dict[str, bool] = {}
    for node in statements:
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare):
            raise DataError(f"test: {reprlib.repr(ast.unparse(node))} cannot fail. Put `assert` before it.")
        if isinstance(node, ast.ClassDef):
            is_case[node.name] = any(is_case.get(base, "Test" in base) for base in map(ast.unparse, node.bases))
        if isinstance(node, ast.ClassDef) and is_case[node.name]:
            # A reply can raise SkipTest too, so a skip passes only in tests that speak of one.
            calls.append(UNITTEST.format(case=node.name, may_skip=bool(re.search(r"\b[Ss]kip", source))))
        elif isinstance(node, ast.ClassDef) and node.name.startswith("Test"):
            calls += [_call(method, f"{node.name}().", 1) for method in node.body if _is_test(method)]
        elif isinstance(node, FUNCTIONS) and node.name not in called:
            if node.name == "check" and node.args.args:
                if not entry_point:
                    raise DataError("entry_point: missing, but test defines check(). Name the function to check.")
                calls.append(f"check({entry_point})")
            elif _is_test(node) or node.name == "check":
                calls.append(_call(node, "", 0))
    running = (inner for node in statements if not isinstance(node, DEFINITIONS) for inner in ast.walk(node))
    if not calls and not any(isinstance(node, ast.Assert | ast.Raise | ast.Call) for node in running):
        raise DataError(f"test: {reprlib.repr(source)} checks nothing. {LAYOUTS}")
    return ["__name__ = '__main__'", ast.unparse(_Guard().visit(tree)), *calls]


def _is_test(node: ast.stmt) -> TypeGuard[ast.FunctionDef | ast.AsyncFunctionDef]:
    return isinstance(node, FUNCTIONS) and node.name.startswith("test")


def _call(test: ast.FunctionDef | ast.AsyncFunctionDef, owner: str, bound: int) -> str:
    if len(test.args.args) - len(test.args.defaults) > bound:
        raise DataError(f"test: {test.name} takes arguments, and nothing calls it. Add the calls to the tests.")
    call = f"{owner}{test.name}()"
    return f"__import__('asyncio').run({call})" if isinstance(test, ast.AsyncFunctionDef) else call


def _pieces(reply: str) -> list[str]:
    """The parts of a reply that may be code: its Python blocks, or else the text itself."""
    if _parse(reply) is not None:
        return [reply]
    answer = reply.rpartition("</think>")[2].replace("\r\n", "\n")
    before, *rest = FENCE.split(answer)
    blocks = [block.partition("\n") for block in rest[::2]]
    python = [text for language, _, text in blocks if language.strip().lower().startswith("py")]
    plain = [text for language, _, text in blocks if not language.strip()]
    # A reply that goes on with its prompt's block has its code before the first fence.
    statements = _parse(before) or (_parse(_as_body("def f():", before)) if before.count("\n") else None) or []
    if blocks and not blocks[0][0].strip() and any(isinstance(node, DEFINITIONS) for node in statements):
        return [before]
    return python or plain or [answer]


def _program(reply: str) -> list[str]:
    """The last piece that is a valid program, if any is."""
    pieces = [textwrap.dedent(piece) for piece in _pieces(reply)]
    return [piece for piece in pieces if _parse(piece)][-1:]


def _as_body(opening: str, body: str) -> str:
    return f"{opening.rstrip()}\n{body}"


def _solution(reply: str, prompt: str | Sequence[Mapping[str, Any]] | None, entry_point: str | None) -> list[str]:
    """The sources that make up the solution, with the prompt's imports and helpers. Empty if there is no code."""
    opening = _opening(prompt)
    pieces = _pieces(reply)
    parsed = [
        (text, _parse(text) or []) for piece in pieces for text in [piece if _parse(piece) else textwrap.dedent(piece)]
    ]
    defined = {node.name for _, statements in parsed for node in statements if isinstance(node, DEFINITIONS)}
    indented = pieces[0].lstrip("\n").startswith((" ", "\t"))
    if opening and pieces[0].strip() and entry_point not in defined and (indented or not defined):
        # The reply may have lost the indentation of its first line, or of all of them.
        bodies = [pieces[0], f"    {pieces[0].lstrip()}", textwrap.indent(pieces[0], "    ")]
        for source in [*(_as_body(opening, body) for body in bodies), opening + reply]:
            if _parse(source):
                return [source]
    # Blocks that only show the code in use are left out. Of two definitions, the later one wins.
    kept = [
        text
        for text, statements in parsed
        if any(isinstance(node, DEFINITIONS) for node in statements)
        or (statements and all(isinstance(node, IMPORTS) for node in statements))
    ] or [text for text, statements in parsed if statements][:1]
    given = _statements(opening)
    context = [
        ast.unparse(node) for node in given if isinstance(node, (*DEFINITIONS, *IMPORTS, ast.Assign, ast.AnnAssign))
    ]
    return [*context, *kept] if kept else []


def _opening(prompt: str | Sequence[Mapping[str, Any]] | None) -> str:
    """The code with which the prompt leaves off, if it defines anything."""
    if prompt and not isinstance(prompt, str):
        prompt = next(
            (str(message.get("content")) for message in reversed(prompt) if message.get("role") == "user"), ""
        )
    text = str(prompt or "")
    for piece in [text, *reversed(_pieces(text))]:
        if any(isinstance(node, DEFINITIONS) for node in _statements(piece)):
            return piece
    return ""


def _statements(source: str) -> list[ast.stmt]:
    """Its last definition may still lack a body."""
    return _parse(source) or _parse(_as_body(source, "    pass")) or []
