"""The plans of runs that earlier releases began."""

from typing import Any

FORMAT_VERSION = 3
# What makes a run the user's own, whatever model a release trains for it.
IDENTITY = ("format_version", "data", "from_model", "from_weights", "seed", "preset")


def is_outdated(plan: dict[str, Any]) -> bool:
    """Whether it fitted an ensemble or rehearsed, so that its checkpoints are not those of today's run."""
    fitted_more = plan.get("grounder", "none") != "none" or plan.get("from_model")
    return plan.get("format_version", 1) < FORMAT_VERSION and bool(fitted_more)


def upgraded_plan(plan: dict[str, Any]) -> dict[str, Any]:
    """An outdated run starts again, as today's run of the same preset on the same data."""
    if not is_outdated(plan):
        return plan
    return {name: value for name, value in plan.items() if name in IDENTITY and value is not None}
