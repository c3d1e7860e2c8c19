import pytest

from chips.compilers import CHIPS


def pytest_addoption(parser):
    parser.addoption("--chips", default="T4", help=f"any of {','.join(CHIPS)}")


def pytest_generate_tests(metafunc):
    """Runs each test for each chosen chip, or for those among them that its `only` mark names."""
    names = metafunc.config.getoption("--chips").split(",")
    if only := metafunc.definition.get_closest_marker("only"):
        names = [name for name in names if name in only.args]
    metafunc.parametrize("chip", [pytest.param(CHIPS[name], id=name) for name in names])


def pytest_configure(config):
    config.addinivalue_line("markers", "only(*names): a test for just these chips")
