"""Placing a run's parts on a Ray cluster. The loop stays on the driver, and is the one that runs on a laptop."""

from sapwood.errors import import_extra

import_extra("ray", "ray")
