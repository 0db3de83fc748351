import logging

import pytest


@pytest.fixture
def plan_steps():
    """The list of each `PlanStep` that the planner reports during the test."""
    steps = []
    handler = logging.Handler()
    handler.emit = lambda record: steps.append(record.args[0])
    logger = logging.getLogger("nearkin.search")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    yield steps
    logger.propagate = True
    logger.setLevel(logging.NOTSET)
    logger.removeHandler(handler)
