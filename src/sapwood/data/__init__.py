"""From files, hub datasets and Python rows to checked tasks."""

from sapwood.data.layouts import Needs, to_task
from sapwood.data.loading import load_tasks, read_rows
from sapwood.data.sources import Split
from sapwood.data.taskset import TaskSet

__all__ = ["Needs", "Split", "TaskSet", "load_tasks", "read_rows", "to_task"]
