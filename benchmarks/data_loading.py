"""Time and memory of loading a dataset, each case in a process of its own.

python benchmarks/data_loading.py [--rows 100000]
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from sapwood.config.data import DataConfig
from sapwood.data import load_tasks
from sapwood.errors import DataError

STORY = "A shop sells pears in crates. On Monday it sold {0} crates, and on Tuesday {1} more than on Monday. " * 2


def plain_row(number: int) -> dict:
    return {"question": STORY.format(number, number % 97) + "How many in all?", "answer": f"#### {number}"}


def verl_row(number: int) -> dict:
    return {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": plain_row(number)["question"]}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": str(number)},
        "extra_info": {"split": "train", "index": number},
    }


def write(path: Path, rows: Iterator[dict]) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(path: Path) -> None:
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    try:
        tasks = load_tasks(path, DataConfig())
    except DataError as error:
        print(f"refused in {time.perf_counter() - start:.2f} s: {str(error).removeprefix(str(path))}")
        return
    seconds, held = time.perf_counter() - start, psutil.Process().memory_info().rss - before
    tasks.draw(0, seed=0)
    start = time.perf_counter()
    for number in range(10_000):
        tasks.draw(number, seed=0)
    draw = (time.perf_counter() - start) / 10_000
    print(
        f"file {path.stat().st_size / 1e6:.0f} MB, {seconds:.2f} s, holds {held / 1e6:.0f} MB, draw {draw * 1e6:.0f} us"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="one case has ten times as many")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.measure)
    count = arguments.rows
    cases: list[tuple[str, int, Callable[[int], dict]]] = [
        ("plain.jsonl", count, plain_row),
        ("plain.jsonl", 10 * count, plain_row),
        ("last-row-bad.jsonl", count, lambda number: plain_row(number) if number < count - 1 else {"question": 7}),
        ("plain.csv", count, plain_row),
        ("verl.jsonl", count, verl_row),
        ("verl.parquet", count, verl_row),
    ]
    with tempfile.TemporaryDirectory() as folder:
        for name, size, make in cases:
            write(Path(folder, name), map(make, range(size)))
            print(f"{name:20}{size:>10,} rows: ", end="", flush=True)
            subprocess.run([sys.executable, __file__, "--measure", Path(folder, name)], check=True)


if __name__ == "__main__":
    main()
