"""What a run shows of itself: its metrics files, the terminal, warnings and loggers. Nothing here imports torch."""

from sapwood.monitor.loggers import Logger, check
from sapwood.monitor.monitor import Monitor
from sapwood.monitor.rules import advice

__all__ = ["Logger", "Monitor", "advice", "check"]
