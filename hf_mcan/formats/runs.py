"""The plans and records of runs that earlier releases made."""

FORMAT_VERSION = 3
# What makes a run the user's own, whatever model a release trains for it.
IDENTITY = ("format_version", "data", "from_model", "from_weights", "seed", "preset")
# The settings that a plan of format 1 lacks, as its run had them.
BEFORE_THESE_SETTINGS = {"half_encoders": False, "int8_encoders": False, "stop_early": False, "residual_rate": 1.0}


def is_outdated(plan: dict) -> bool:
    """Whether it fitted an ensemble or rehearsed, so that its checkpoints are not those of today's run."""
    fitted_more = plan.get("grounder", "none") != "none" or plan.get("from_model")
    return plan.get("format_version", 1) < FORMAT_VERSION and bool(fitted_more)


def upgraded_plan(plan: dict) -> dict:
    """An outdated run starts again, as today's run of the same preset on the same data."""
    if is_outdated(plan):
        return {name: value for name, value in plan.items() if name in IDENTITY and value is not None}
    return plan and BEFORE_THESE_SETTINGS | plan


def upgraded_record(record: dict) -> dict:
    """A `training.json` of format 1 names its question encoder in the plan alone."""
    text_encoder = record["plan"]["text_encoder"]
    if record.get("question_encoder") is None and text_encoder != "none":
        return record | {"question_encoder": text_encoder}
    return record
