"""What a run prints: a live display in a terminal, and plain lines anywhere else."""

import math
import re
from datetime import timedelta
from time import monotonic

from rich.columns import Columns
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sapwood.monitor.history import Row
from sapwood.monitor.stats import MovingStat

LINE_SECONDS = 5
"""The least time between two plain lines about steps."""
SILENCE_SECONDS = 30
"""After this long without a plain line, the current activity is printed."""
PACE_SECONDS = 600
FIGURES = {
    "env_steps": ("env steps", "{:,.0f}"),
    "episode_return": ("return", "{:,.2f}"),
    "reward": ("reward", "{:.3f}"),
    "loss": ("loss", "{:.3g}"),
    "pair_accuracy": ("pairs right", "{:.0%}"),
    "kl": ("KL", "{:.2g}"),
    "entropy": ("entropy", "{:.2f}"),
    "reply_length": ("reply length", "{:.0f}"),
    "step_seconds": ("s/step", "{:.2f}"),
}

DETAIL = re.compile(r"^(step|rows|sampled_tokens|unparsed)$|^accuracy|/|_(low|high)$")


def printable(text: str) -> str:
    """Control characters are spelt out, so that text cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def describe_evaluation(row: Row) -> str:
    """The main figures. The rest are in `evals.jsonl`."""
    accuracy = [f"accuracy {_accuracy(row)}"] if row.get("accuracy") is not None else []
    others = (
        f"{key} {value:.1%}" if key.startswith(("pass@", "best_of", "cut_off")) else f"{key} {value:.4g}"
        for key, value in row.items()
        if isinstance(value, int | float) and not DETAIL.search(key) and (value or key != "unscored")
    )
    return f"Evaluation {_when(row)}: {', '.join([*accuracy, *others])}"


def describe_outcome(evaluations: list[Row]) -> str | None:
    """Held-out accuracy at the first and the last evaluation, and at the best if that is another."""
    rows = [row for row in evaluations if row.get("accuracy") is not None]
    if len(rows) < 2:
        return None
    first, last, best = rows[0], rows[-1], max(rows[1:], key=lambda row: row["accuracy"])
    outcome = f"Held-out accuracy: {_accuracy(first)} {_when(first)}, {_accuracy(last)} {_when(last)}."
    if best["accuracy"] > max(first["accuracy"], last["accuracy"]):
        outcome += f" The highest was {best['accuracy']:.1%} {_when(best)}."
    return outcome


def _accuracy(row: Row) -> str:
    low, high = row.get("accuracy_low"), row.get("accuracy_high")
    return f"{row['accuracy']:.1%}" + ("" if low is None or high is None else f" (interval {low:.1%} to {high:.1%})")


def _when(row: Row) -> str:
    return f"after step {row['step']}" if row["step"] else "before training"


class Terminal:
    """Calls only record what happened. The live display draws it once a second, from Rich's thread."""

    def __init__(self, total_steps: int, first_step: int) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._total_steps = total_steps
        self._step = first_step - 1
        self._figures: Row = {}
        self._activity: tuple[str, int | None, int | None] = ("", None, None)
        self._pace = MovingStat(PACE_SECONDS)
        self._step_seconds = math.nan
        self._started = self._said_at = monotonic()
        self._stepped_at: float | None = None
        self._step_said_at = -math.inf
        self._step_unsaid = False
        self._live: Live | None = None

    def open(self) -> None:
        if self._console.is_interactive:
            self._live = Live(console=self._console, get_renderable=self._draw, refresh_per_second=1, transient=True)
            self._live.start(refresh=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None
        self._say_step()

    def step(self, row: Row) -> None:
        now = monotonic()
        # The time between steps takes in evaluations and checkpoints. Before the first, it would take in loading.
        self._pace.update(now - self._stepped_at if self._stepped_at else row.get("step_seconds") or math.nan)
        self._step_seconds = self._pace.average()
        self._step, self._stepped_at, self._step_unsaid = row["step"], now, True
        # A step in which no episode ended has no return. Any other figure belongs to its own step.
        lasting = {key: value for key, value in self._figures.items() if key == "episode_return"}
        self._figures = lasting | {key: row[key] for key in FIGURES if row.get(key) is not None}
        if not self._live and now - self._step_said_at >= LINE_SECONDS:
            self._say_step()

    def activity(self, text: str, done: int | None, total: int | None) -> None:
        preparing = self._stepped_at is None and done is None and text != self._activity[0]
        self._activity = (text, done, total)
        if not self._live and text and (preparing or monotonic() - self._said_at >= SILENCE_SECONDS):
            self._print(self._doing())

    def say(self, text: str, style: str = "") -> None:
        """A line that stays, after that of the step which it follows."""
        if not self._live:
            self._say_step()
        self._print(text, style)

    def _print(self, text: str, style: str = "") -> None:
        self._said_at = monotonic()
        self._console.print(Text(printable(text), style), soft_wrap=not self._console.is_interactive)

    def _say_step(self) -> None:
        if self._step_unsaid:
            self._step_unsaid, self._step_said_at = False, monotonic()
            figures = (f"{name} {value}" for name, value in self._named_figures())
            self._print("  ".join(filter(None, [self._position(), *figures, self._time_left()])))

    def _position(self) -> str:
        return f"step {self._step}/{self._total_steps}"

    def _named_figures(self) -> list[tuple[str, str]]:
        figures = self._figures
        return [(name, layout.format(figures[key])) for key, (name, layout) in FIGURES.items() if key in figures]

    def _doing(self) -> str:
        text, done, total = self._activity
        return text if done is None else f"{text} {done:,}" + (f"/{total:,}" if total else "")

    def _time_left(self) -> str:
        steps_left = self._total_steps - self._step
        if steps_left <= 0 or self._stepped_at is None or math.isnan(self._step_seconds):
            return ""
        spent = min(monotonic() - self._stepped_at, self._step_seconds)
        return f"{timedelta(seconds=round(steps_left * self._step_seconds - spent))} left"

    def _draw(self) -> Group:
        elapsed = f"{timedelta(seconds=int(monotonic() - self._started))} elapsed"
        progress = Table.grid(padding=(0, 2))
        progress.add_row(
            Text(self._position(), "bold"),
            ProgressBar(self._total_steps, self._step, width=max(10, min(40, self._console.width - 56))),
            Text(", ".join(filter(None, [elapsed, self._time_left()]))),
        )
        figures = [Text.assemble((f"{name} ", "dim"), value) for name, value in self._named_figures()]
        doing = Text(printable(self._doing()), "cyan", no_wrap=True, overflow="ellipsis")
        return Group(progress, Columns(figures, padding=(0, 2)), doing)
