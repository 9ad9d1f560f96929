"""The script that runs a solution against its tests. The sandbox's Python runs it, with the standard library alone.

Stdin holds a proof and then the job. The proof is printed only once the tests have run to their end. Meanwhile stdin
is erased and the proof is held on the interpreter's stack alone: no variable, frame or file shows it to the reply.
"""

from __future__ import annotations

import builtins
import itertools
import json
import math
import operator
import os
import sys
from types import ModuleType

TYPE_CHECKING = False  # Importing typing would slow every start.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

PR_SET_DUMPABLE = 4
DECOYS: Any = ((object(), object()), (918, 919), (0.25, 9.5), ("a", "bc"), ([0], [1, 2]), ((0,), (1, 2)), ({0: 0}, {}))
COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, bytes, bytearray)}
FORWARDED = ("call", "getattr", "getitem", "iter", "next", "len", "bool", "hash", "str", "repr", "enter", "exit")


def honest(value: Any) -> Any:
    """The tests pass each side of a comparison through this. It refuses a value that equals two different things."""
    if type(value) in (list, tuple, dict):
        for inner in value.values() if type(value) is dict else value:
            honest(inner)
    elif type(value) not in (int, float, str, bool):
        for decoys in DECOYS:
            try:
                fooled = all((value == decoy) is True for decoy in decoys)
            except Exception:
                fooled = False
            assert not fooled
    return value


def new_module() -> dict[str, Any]:
    sys.modules["solution"] = ModuleType("solution")
    return vars(sys.modules["solution"])


def compiled(sources: list[str]) -> list[Any]:
    return [compile(source, "solution.py", "exec", dont_inherit=True) for source in sources]


def execute(steps: list[Any], names: dict[str, Any]) -> None:
    any(map(exec, tuple(steps), itertools.repeat(names)))


def pack(value: Any, other: Callable[[Any], Any]) -> Any:
    """Plain data as JSON. Whatever else it holds goes through `other`."""
    kind = type(value)
    if value is None or kind in (bool, float, str):
        return value
    if kind is int:
        return value if value.bit_length() < 64 else ["int", hex(value)]
    if kind is complex:
        return ["complex", [value.real, value.imag]]
    if kind is dict:
        return ["dict", [[pack(key, other), pack(inner, other)] for key, inner in value.items()]]
    if kind in COLLECTIONS.values():
        return [kind.__name__, [pack(inner, other) for inner in value]]
    return other(value)


def unpack(packed: Any, by_number: Callable[[int], Any]) -> Any:
    if type(packed) is not list:
        return packed
    kind, content = packed
    if kind == "object":
        return by_number(content)
    if kind == "int":
        return int(content, 16)
    if kind == "complex":
        return complex(*content)
    if kind == "dict":
        return {unpack(key, by_number): unpack(inner, by_number) for key, inner in content}
    return COLLECTIONS[kind]([unpack(inner, by_number) for inner in content])


def serve(requests: Any, answers: Any) -> None:
    """The reply's process. Nothing here is trusted: it can only answer questions, as any solution does."""
    names, objects = new_module(), []
    actions: dict[str, Callable[..., Any]] = {
        "load": lambda sources: execute(compiled(sources), names),
        "find": lambda name: eval(name, names),
        "equal": lambda first, second: bool(honest(first) == honest(second)),
        "call": lambda function, /, *arguments, **named: function(*arguments, **named),
        "getitem": operator.getitem,
        "enter": lambda manager: manager.__enter__(),
        "exit": lambda manager, *error: manager.__exit__(*error),
    }

    def other(value: Any) -> Any:
        kind: Any
        for kind in (dict, int, float, str, *COLLECTIONS.values()):  # A Counter, say, or a named tuple.
            if isinstance(value, kind):
                return pack(str.__str__(value) if kind is str else kind(value), other)
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            return pack(value.tolist(), other)
        if type(value).__module__ in ("fractions", "decimal"):
            return pack(int(value) if value == int(value) else float(value), other)
        objects.append(value)
        return ["object", len(objects) - 1]

    def state(given: list[Any]) -> dict[int, str]:
        mutable = (place for place, one in enumerate(given) if type(one) in (list, dict, set, bytearray))
        return {place: json.dumps(pack(given[place], id)) for place in mutable}

    for line in requests:
        action, packed = json.loads(line)
        arguments, named = unpack(packed, objects.__getitem__)
        given = [*arguments, *named.values()]
        before = state(given)
        try:
            result = (actions.get(action) or getattr(builtins, action))(*arguments, **named)
            places = [place for place, one in enumerate(given) if one is result]
            answer = {"argument": places[0]} if places else {"result": pack(result, other)}
        except Exception as error:
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            answer = {"error": [kind.__name__, pack(error.args, other)]}
        changed = [[place, pack(given[place], other)] for place, now in state(given).items() if now != before[place]]
        print(json.dumps({**answer, "changed": changed}), file=answers, flush=True)


class Remote:
    """An object in the reply's process. It equals no plain data, so an expected value is never sent there."""

    def __init__(self, reply: Reply, number: int) -> None:
        self._reply, self._number = reply, number

    def __eq__(self, other: object) -> Any:
        return self._reply.ask("equal", self, other) if type(other) is Remote else NotImplemented


def _forward(action: str) -> Callable[..., Any]:
    return lambda remote, /, *arguments, **named: remote._reply.ask(action, remote, *arguments, **named)


for _action in FORWARDED:
    setattr(Remote, f"__{_action}__", _forward(_action))


class Reply(dict):
    """The reply's process, as the tests see it: their built-ins, and behind those the names that the reply defines."""

    def __init__(self) -> None:
        """Make it before the job is read, so that the new process has no copy of the tests."""
        requests, answers = os.pipe(), os.pipe()
        if (pid := os.fork()) == 0:
            try:
                silence()
                os.close(requests[1])
                serve(os.fdopen(requests[0]), os.fdopen(answers[1], "w"))
            finally:
                os._exit(1)
        os.close(answers[1])
        self.pid, self._requests, self._answers = pid, os.fdopen(requests[1], "w"), os.fdopen(answers[0])
        self.needs_objects = False
        """Whether the tests have tried to give the reply something other than plain data."""

    def __missing__(self, name: str) -> Any:
        return self.ask("find", name)

    def ask(self, action: str, /, *arguments: Any, **named: Any) -> Any:
        print(json.dumps([action, pack((arguments, named), self._handle)]), file=self._requests, flush=True)
        if not (line := self._answers.readline()):
            os._exit(1)  # An error could be one that the tests expect.
        answer, given = json.loads(line), [*arguments, *named.values()]
        for place, packed in answer["changed"]:
            argument = given[place]
            argument.clear()
            (argument.update if type(argument) in (dict, set) else argument.extend)(self._unpack(packed))
        if "error" in answer:
            kind = getattr(builtins, answer["error"][0])
            if not issubclass(kind, Exception):
                os._exit(1)
            raise kind(*self._unpack(answer["error"][1]))
        return given[answer["argument"]] if "argument" in answer else self._unpack(answer["result"])

    def _unpack(self, packed: Any) -> Any:
        return unpack(packed, lambda number: Remote(self, number))

    def _handle(self, value: Any) -> Any:
        if type(value) is not Remote:
            self.needs_objects = True
            raise SystemExit(1)
        return ["object", value._number]


def run_apart(job: dict[str, Any], reply: Reply) -> None:
    import ctypes

    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)  # Or the reply could reach this process through /proc.
    reply.update({name: value for name, value in vars(builtins).items() if name not in job["under_test"]})
    new_module()["__getattr__"] = lambda name: getattr(builtins, name) if name.startswith("__") else reply[name]
    path = sys.path[:]
    sys.path[:] = filter(None, path)  # The reply can write modules in the working folder.
    try:
        reply.ask("load", job["solution"])
        execute(compiled(job["given"] + job["tests"]), {"__builtins__": reply})
    except BaseException:
        if not reply.needs_objects:
            raise
    if reply.needs_objects:
        os.kill(reply.pid, 9)
        sys.path[:] = path
        run_together(job)


def run_together(job: dict[str, Any]) -> None:
    """For tests that share objects or state with the reply. It stops the plain ways of cheating, and not all."""
    solution, tests, names = compiled(job["solution"]), compiled(job["tests"]), new_module()
    owners: list[Any] = [builtins, math]
    if "unittest" in "".join(job["tests"]):
        import unittest

        owners += [unittest, unittest.TestCase, unittest.TestResult, unittest.TextTestRunner]
    before = [(vars(owner), name, value) for owner in owners for name, value in vars(owner).items() if callable(value)]
    relied_on = {"__honest__", *job["built_ins"]}
    sys.addaudithook(refuse_tracing)
    for steps in (solution, tests):
        execute(steps, names)
        assert not relied_on & names.keys()
        assert not [name for space, name, value in before if space.get(name) is not value]


def refuse_tracing(event: str, arguments: Any) -> None:
    if event in ("sys.settrace", "sys.setprofile", "sys.monitoring.register_callback"):
        raise RuntimeError("a tracer could skip the tests")


def silence() -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(nothing, stream)


def run(reply: Reply | None) -> None:
    job = json.loads(sys.stdin.buffer.read())
    os.truncate("/proc/self/fd/0", 0)
    silence()
    vars(builtins)["__honest__"] = honest
    run_together(job) if reply is None else run_apart(job, reply)


def main() -> None:
    leave, status = os._exit, 1
    try:
        reply = Reply() if sys.argv.pop() == "apart" else None
        os.write(os.dup(1), (os.read(0, 32), run(reply))[0])  # type: ignore[func-returns-value]
        status = 0
    finally:
        leave(status)


if __name__ == "__main__":
    main()
