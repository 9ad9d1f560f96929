"""The manual's walk from a file to a gradient is the way that a sample really takes."""

import json
import re
import sys
from pathlib import Path

import runs
import sapwood

MANUAL = Path(__file__).parents[2] / "docs/architecture.md"


def test_the_steps_lie_in_five_files_and_are_called_in_that_order(tiny_model, tmp_path):
    steps = re.findall(r"^\| \d+ \| `(\S+\.py)` \| `(\S+)` \|", MANUAL.read_text(), re.MULTILINE)
    wanted = [(str(Path(sapwood.__file__).parent / file), function) for file, function in steps]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, runs.ROWS)))
    called = {}
    sys.setprofile(lambda frame, *_: called.setdefault((frame.f_code.co_filename, frame.f_code.co_qualname)))
    try:
        runs.trainer(tiny_model, tmp_path / "run", data={"train": tmp_path / "rows.jsonl"}).dev()
    finally:
        sys.setprofile(None)
    assert [step for step in called if step in wanted] == wanted
    assert len(dict(steps)) == 5
