"""Will it fit? Answered by the real GPU compiler, on a machine without a GPU."""

from jaxoffload.planner.planning import plan
from jaxoffload.planner.report import Plan

__all__ = ["Plan", "plan"]
