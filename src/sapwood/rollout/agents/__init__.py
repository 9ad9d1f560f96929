"""Agents that Sapwood runs itself: tools, environments, tree search and credit by turn."""

from sapwood.rollout.agents.environment import Step
from sapwood.rollout.agents.tools import shell
from sapwood.rollout.agents.workflow import AgentWorkflow

__all__ = ["AgentWorkflow", "Step", "shell"]
