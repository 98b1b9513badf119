"""A pytest plugin under which the tests that need a GPU find the simulated one: `pytest -p tests.devices.rehearsal`."""

from contextlib import ExitStack

import pytest

from tests.devices.simulated import simulated


def pytest_addoption(parser):
    parser.addoption("--share", type=float, default=1.0, help="of the chosen tests to run")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    stack = ExitStack()
    stack.enter_context(simulated(memory=2**32))  # too small for the tests that would fill a real one
    early_config.add_cleanup(stack.close)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    items[:] = items[:: round(1 / config.getoption("share"))]
