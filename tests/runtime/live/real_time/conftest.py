"""Real runs at 100 ticks a second, beside a simulated vehicle."""

import pytest

from support.vehicle import Vehicle, export_bundle


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return export_bundle(tmp_path_factory.mktemp("vehicle"))


@pytest.fixture
def vehicle(tmp_path):
    with Vehicle(tmp_path / "vehicle") as made:
        yield made


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
