import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sapwood.monitor.session import session_id
from sapwood.monitor.stats import MovingStat
from sapwood.monitor.timer import StageTimer


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_moving_statistics_cover_the_last_seconds():
    stat = MovingStat(10, clock := Clock())
    assert math.isnan(stat.average())
    for clock.now, value in ((0, 100), (5, 1), (6, math.nan), (12, 5)):
        stat.update(value)
    assert stat.average() == 3
    clock.now = 23
    assert math.isnan(stat.average())


def test_stages_add_up_and_start_again_at_each_lap():
    timer = StageTimer(clock := Clock())
    for stage, seconds in (("sample", 2), ("update", 3), ("sample", 4)):
        with timer(stage):
            clock.now += seconds
        clock.now += 100
    assert timer.lap() == {"sample_seconds": 6, "update_seconds": 3}
    with pytest.raises(KeyError), timer("update"):
        clock.now += 1
        raise KeyError
    clock.now += 100
    assert timer.lap() == {"sample_seconds": 0, "update_seconds": 1}


def test_overlapping_work_counts_once_and_is_split_between_laps():
    timer = StageTimer(clock := Clock())
    with timer("judge"):
        clock.now += 1
        with timer("judge"):
            clock.now += 2
        assert timer.lap() == {"judge_seconds": 3}
        clock.now += 4
    assert timer.lap() == {"judge_seconds": 4}


def test_a_run_has_one_session_id(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        [shared] = set(pool.map(session_id, [tmp_path / "a"] * 4))
    assert shared == session_id(tmp_path / "a") != session_id(tmp_path / "b")


def test_the_monitor_imports_no_heavy_library():
    code = "import sys, sapwood.monitor; print({'torch', 'wandb', 'tensorboard'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
