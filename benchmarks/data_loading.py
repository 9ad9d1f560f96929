"""Time and peak memory from a dataset to a first result, each case in a process of its own.

python benchmarks/data_loading.py [--rows 100 100000] [--cases load:plain.csv run:verl.parquet list:plain]

A case is a way in and a file. `load` only reads and checks the rows. `dev`, `run` (one step) and `eval` (8 rows) are
the whole commands, on a tiny model. `list` and `dataset` give `Trainer.fit` its rows from Python, and their time starts
once those are made.
"""

import argparse
import csv
import gzip
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny

FILES = ("plain.jsonl", "plain.jsonl.gz", "plain.json", "plain.csv", "plain.parquet", "verl.jsonl", "verl.parquet")
COMMANDS = ("dev:plain.jsonl", "run:plain.jsonl", "eval:plain.jsonl", "list:plain", "dataset:plain")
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


def rows_of(path: Path, count: int) -> Iterator[dict]:
    return map(verl_row if path.name.startswith("verl") else plain_row, range(count))


def write(path: Path, count: int) -> None:
    rows = rows_of(path, count)
    if path.suffix == ".parquet":
        import pyarrow.parquet

        return pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
    with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["question", "answer"])
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".json":
            file.write(json.dumps(list(rows)))
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def measure(way: str, path: Path, count: int, model: str, output: str) -> str:
    settings = {"model": model, "output": output, "judges": ["math"], "train": {"steps": 1}, "eval": {"rows": 8}}
    settings["rollout"] = {"max_new_tokens": 8, "group_size": 2}
    rows = list(rows_of(path, count)) if way in ("list", "dataset") else None
    if way == "dataset":
        import datasets

        rows = datasets.Dataset.from_list(rows)
    start = time.perf_counter()
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        if way == "load":
            from sapwood.config.data import DataConfig
            from sapwood.data import load_tasks

            load_tasks(path, DataConfig())
        elif rows is not None:
            from sapwood import Trainer

            Trainer(**settings).fit(rows)
        else:
            from sapwood import cli

            config = Path(output, "job.yaml")
            config.write_text(json.dumps(settings | {"data": {"eval" if way == "eval" else "train": str(path)}}))
            sys.argv = ["sapwood", way, str(config)]
            try:
                cli.main()
            except SystemExit as end:
                if end.code:
                    raise RuntimeError(sys.stderr.getvalue()) from None
    return f"{time.perf_counter() - start:5.1f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10:5,} MiB"


def apart(function: Callable[..., object], *arguments: object) -> object:
    """In a fresh process, so that no case inherits the imports or the memory of another."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 100_000, 1_000_000])
    parser.add_argument("--cases", nargs="+", default=[*(f"load:{file}" for file in FILES), *COMMANDS])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = f"{folder}/model"
        if any(not case.startswith("load:") for case in arguments.cases):
            apart(tiny.save, model)
        for count in arguments.rows:
            for case in arguments.cases:
                way, _, name = case.partition(":")
                path = Path(folder, str(count), name)
                path.parent.mkdir(exist_ok=True)
                if path.suffix and not path.exists():
                    apart(write, path, count)
                figures = apart(measure, way, path, count, model, tempfile.mkdtemp(dir=folder))
                print(f"{case:22}{count:>10,} rows: {figures}", flush=True)


if __name__ == "__main__":
    main()
