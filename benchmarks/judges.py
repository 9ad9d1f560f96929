"""What judging costs: the built-ins, checking rows, and the worker processes. Usage: judges.py [GSM8K_FOLDER]"""

import asyncio
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from sapwood.judges import math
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
