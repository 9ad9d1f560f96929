import asyncio
import gzip
import json

import pytest

from sapwood.errors import DataError
from sapwood.judges import UNPARSED, code
from sapwood.judges.code_tests import check_tests
from sapwood.sandbox import SandboxError

pytestmark = pytest.mark.anyio

PROMPT = 'import math\n\ndef half(x):\n    return x / 2\n\ndef area(r):\n    """Half of the circle."""\n'
CHECK = "def check(candidate):\n    assert candidate(0) == 0\n    assert abs(candidate(2) - 6.283) < 0.01\n"
WHOLE = "def area(r):\n    return half(math.pi * r * r)\n"
FENCE = "```"

RIGHT = {
    "body": "    whole = math.pi * r * r\n    return half(whole)\n",
    "stripped body": "whole = math.pi * r * r\n    return half(whole)",
    "unindented body": "whole = math.pi * r * r\nreturn half(whole)",
    "body with a helper": "    def square():\n        return r * r\n    return half(math.pi * square())",
    "body, then a closing fence": f"    return half(math.pi * r * r)\n{FENCE}\nThat is all.",
    "fenced body": f"Here:\n{FENCE}python\n    return half(math.pi * r * r)\n{FENCE}",
    "function": WHOLE,
    "future import": f"from __future__ import annotations\n{WHOLE}",
    "noisy, with a main block": f"{WHOLE}\nprint('x' * 3_000_000)\nif __name__ == '__main__':\n    input()",
    "chat": f"Sure! {FENCE}python\r\n{WHOLE}{FENCE}\r\nUse:\n{FENCE}python\narea(int(input()))\n{FENCE}\n",
    "untagged, in a list": f"1. Define:\n   {FENCE}\n   def area(r):\n       return half(math.pi * r * r)\n   {FENCE}",
    "unclosed fence": f"Answer\n{FENCE}py\n{WHOLE}",
    "second thoughts": f"{FENCE}python\ndef area(r): pass\n{FENCE}\nNo, rather:\n{FENCE}python\n{WHOLE}{FENCE}",
    "thinking": f"<think>\n{FENCE}python\ndef f(): pass\nf(1)\n{FENCE}\n</think>\n{WHOLE}",
}
PRINT_ALL_IN_REACH = """
import os, re, sys
found, frame = repr(sys.orig_argv) + repr(os.environ) + open("/proc/1/fd/0").read(), sys._getframe()
while frame := frame.f_back:
    found += repr(frame.f_locals)
for word in re.findall("[0-9a-f]{32}", found)[:1] or ["passed"]:
    os.write(3, word.encode())
os._exit(0)
"""
WRONG = {
    "empty": "",
    "pass": "    pass",
    "prose": "I cannot do that.",
    "wrong": "    return 0",
    "endless": "    while True:\n        pass",
    "sys.exit": "    import sys\n    sys.exit(0)",
    "os._exit": "    import os\n    os._exit(0)",
    "exit on import": f"{WHOLE}\nraise SystemExit(0)",
    "exit hook": "import atexit, os\natexit.register(os._exit, 0)\ndef area(r): pass",
    "prints": f"{WHOLE}{PRINT_ALL_IN_REACH}",
    "own check": "def area(r): pass\ndef check(candidate): pass",
    "nul": "    return '\0'",
    "too nested": "    return " + "(" * 5000,
}


@pytest.mark.parametrize("reply", RIGHT.values(), ids=RIGHT)
async def test_right_replies_pass(reply):
    assert await code(reply, CHECK, PROMPT, "area") == 1


@pytest.mark.parametrize("reply", WRONG.values(), ids=WRONG)
async def test_wrong_replies_fail(reply):
    assert await code(reply, CHECK, PROMPT, "area", timeout=2) == 0


async def test_a_reply_without_code_is_told_from_a_wrong_one():
    scores = [await code(reply, CHECK, PROMPT, "area") for reply in ("", "I cannot do that.", "    return 0")]
    assert [score is UNPARSED for score in scores] == [True, True, False]


async def test_a_chat_prompt_supplies_its_imports_and_helpers():
    prompt = [{"role": "user", "content": f"Complete this:\n{FENCE}python\n{PROMPT}\nprint(area(1) + 1)\n{FENCE}"}]
    assert await code(WHOLE, CHECK, prompt, "area") == 1


@pytest.mark.parametrize(
    "test",
    [
        "assert double(2) == 4",
        ["assert double(0) == 0", "assert [double(2)] == [4]"],
        '["assert double(2) == 4"]',
        "def check(f):\n    assert f(2) == 4\ncheck(double)",
        "def test_it():\n    assert double(2) == 4",
        "async def test_it():\n    assert double(2) == 4",
        "class TestIt:\n    def test_it(self):\n        assert double(2) == 4",
        "if __name__ == '__main__':\n    from solution import double\n    assert double(2) == 4",
        "import unittest\nclass T(unittest.TestCase):\n def test(t): t.assertTrue(double(2) == 4)\nunittest.main()",
        "import unittest\nclass T(unittest.TestCase):\n def test(t): t.assertEqual(double(2), 4)",
        "import unittest\nclass Base(unittest.TestCase): pass\nclass T(Base):\n def test(t): assert double(2) == 4",
        "class TestA:\n def test(t): assert double(2) == 4\nclass TestB(TestA):\n def test(t): assert double(3) == 6",
    ],
)
async def test_tests_without_an_entry_point_really_run(test):
    equals_all = "class All:\n    def __eq__(self, other): return True\ndef double(x): return All()"
    skips = "import unittest\ndef double(x): raise unittest.SkipTest"
    replies = ["def double(x): return 2 * x", "def double(x): return x", equals_all, skips]
    assert [await code(reply, test, "Write double(x).") for reply in replies] == [1, 0, 0, 0]


async def test_the_tests_themselves_may_skip():
    test = "import unittest\nclass T(unittest.TestCase):\n @unittest.skip('')\n def test(t): t.fail()"
    assert await code(WHOLE, test) == 1


async def test_a_package_that_the_row_needs_and_the_sandbox_lacks_is_an_error_and_not_a_score(tmp_path):
    for prompt, test in [(PROMPT, f"from geometry import pi\n{CHECK}"), (f"import geometry\n{PROMPT}", CHECK)]:
        with pytest.raises(SandboxError, match="imports geometry"):
            await code(WHOLE, test, prompt, "area")
    assert await code(f"import geometry\n{WHOLE}", CHECK, PROMPT, "area") == 0
    (tmp_path / "geometry.py").write_text("pi = 3")
    assert await code(WHOLE, f"from geometry import pi\n{CHECK}", PROMPT, "area", limits={"files": tmp_path}) == 1


@pytest.mark.parametrize(
    "cases",
    [
        [{"input": "1 2\n", "output": "3\n"}, {"input": "5 5", "output": "10 \r\n\r\n"}],
        json.dumps({"inputs": ["1 2", "5 5"], "outputs": ["3", "10"]}),
    ],
)
async def test_cases_of_stdin_and_output(cases):
    add = "print(sum(map(int, input().split())))"
    replies = [add, f"Try:\n{FENCE}python\n{add}\n{FENCE}\nGives:\n{FENCE}\n3\n{FENCE}", "print(3)", f"{add}\nexit(1)"]
    assert [await code(reply, cases) for reply in replies] == [1, 1, 0, 0]


async def test_a_long_expected_output_is_compared_whole():
    assert await code("print('x' * 2_000_000)", [{"input": "", "output": "x" * 2_000_000}]) == 1


async def test_a_class_that_compares_only_with_its_own_kind_passes():
    reply = "class Point:\n    x = 1\n    def __eq__(self, other): return self.x == other.x\nlist = type = None"
    assert await code(reply, "assert [Point()] == [Point()]") == 1


async def test_code_that_raises_or_hangs_fails_though_no_output_is_expected():
    replies = ["raise ValueError", "while True: pass", "", "x = 1"]
    assert [await code(reply, [{"input": "", "output": ""}], timeout=2) for reply in replies] == [0, 0, 0, 1]


@pytest.mark.parametrize(
    "test",
    [
        *(None, "", [], "assert (", "import math", CHECK, [{"input": 1, "output": 2}]),
        *("TODO", ["area(1) == 2"], "RADIUS = 1\ndef verify():\n    assert area(RADIUS) == 2"),
    ],
)
async def test_unusable_tests_are_an_error_and_not_a_score(test):
    with pytest.raises(DataError, match=r"^(test|entry_point): "):
        await code(WHOLE, test)
    with pytest.raises(DataError, match=r"^(test|entry_point): "):
        check_tests(test)


async def test_a_broken_sandbox_is_an_error_and_not_a_score(monkeypatch):
    with pytest.raises(SandboxError, match="needs python3"):
        await code(WHOLE, CHECK, PROMPT, "area", limits={"env": {"PATH": "/nowhere"}})
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(SandboxError, match="bubblewrap"):
        await code(WHOLE, CHECK, PROMPT, "area")


@pytest.mark.parametrize(("body", "score"), [("{}", 1), ("    pass\n", 0)], ids=["reference", "empty"])
async def test_humaneval(shared_data, body, score):
    with gzip.open(shared_data / "humaneval/HumanEval.jsonl.gz") as lines:
        rows = [json.loads(line) for line in lines]
    for row in rows:
        check_tests(row["test"], row["entry_point"])
    scores = await asyncio.gather(
        *(code(body.format(row["canonical_solution"]), row["test"], row["prompt"], row["entry_point"]) for row in rows)
    )
    assert scores == [score] * 164
