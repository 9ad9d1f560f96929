"""What judging costs: the built-ins, checking rows, and the worker processes. Usage: judges.py [GSM8K_FOLDER]"""

import asyncio
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from sapwood.judges import code, exact, format, math
from sapwood.judges.panel import Panel
from sapwood.records import Item, Origin, Rollout, Task


def task(row: int) -> Task:
    return Task(origin=Origin("rows", row), prompt="What is 59 + 63?", answer=f"59 + 63\n#### {row:,}")


def items(count: int) -> list[Item]:
    return [Item(data=task(122), rollout=Rollout(response="The sum of 59 and 63 is 122.")) for _ in range(count)]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def agreement(folder: Path) -> None:
    rows = map(json.loads, (folder / "model_solutions.jsonl").read_text().splitlines())
    cases = [(entry, row["ground_truth"]) for row in rows for entry in row.values() if isinstance(entry, dict)]
    start = time.perf_counter()
    agreed = sum(math(entry["solution"], gold) == entry["is_correct"] for entry, gold in cases)
    each = (time.perf_counter() - start) / len(cases)
    print(f"math on GSM8K: {agreed} of {len(cases)} labels, {each * 1e6:.0f} us a reply")


async def by_length() -> None:
    sentence = "She buys 12 apples and 3 pears, so 12 + 3 = 15 fruits.\n"
    for size in (100, 100_000):
        text = sentence * (size // len(sentence))
        calls = {
            "math": partial(math, text, "15"),
            "exact": partial(exact, text, "15"),
            "format": partial(format, text),
        }
        times = {name: min(seconds(call) for _ in range(3)) for name, call in calls.items()}
        start = time.perf_counter()
        for number in range(5):
            assert await code(f"{text}```python\ndef f(): return {number}\n```", f"assert f() == {number}") == 1
        times["code"] = (time.perf_counter() - start) / 5
        print(f"a reply of {size:,} characters:", ", ".join(f"{name} {t * 1e3:.3f} ms" for name, t in times.items()))


async def through_panel(label: str, judge: object, count: int) -> None:
    start = time.perf_counter()
    async with Panel([judge]) as panel:
        times = [time.perf_counter() - start]
        for batch in (items(count), items(count)):
            start = time.perf_counter()
            await panel.score_group(batch)
            times.append(time.perf_counter() - start)
            assert all(item.reward == 1 for item in batch)
        children = psutil.Process().children(recursive=True)
        megabytes = sum(child.memory_full_info().pss for child in children) / 1e6
    print(
        f"{label}, {count} replies: start {times[0] * 1e3:.0f} ms, first batch {times[1] * 1e3:.1f} ms, "
        f"next {times[2] * 1e3:.1f} ms, {len(children)} processes with {megabytes:.0f} MB"
    )


async def main() -> None:
    if len(sys.argv) > 1:
        agreement(Path(sys.argv[1]))
    await by_length()
    for count in (1_000, 100_000):
        tasks = [task(row) for row in range(count)]
        print(f"checking {count} rows: {seconds(lambda tasks=tasks: Panel(['math']).problems(tasks)):.3f} s")
    del tasks
    for count in (64, 4096):
        await through_panel("math", "math", count)
        await through_panel("a plain function", lambda completion: "122" in completion, count)
    await through_panel("a function that sleeps 1 s", lambda completion: time.sleep(1) or 1, 64)


if __name__ == "__main__":
    asyncio.run(main())
