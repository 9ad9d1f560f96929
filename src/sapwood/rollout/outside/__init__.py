"""Training an agent that only knows how to call an OpenAI-compatible endpoint."""

from sapwood.rollout.outside.function import LLM
from sapwood.rollout.outside.workflow import OutsideWorkflow

__all__ = ["LLM", "OutsideWorkflow"]
