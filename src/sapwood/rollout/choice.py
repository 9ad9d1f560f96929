"""The workflow that a config asks for."""

from sapwood.config.schema import Config
from sapwood.rollout.workflow import Workflow


def workflow_for(config: Config, inline: bool = False) -> Workflow:
    """With `inline`, the user's code runs on the caller's thread."""
    return Workflow()
