from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data():
    """Return the folder of reference data, which is licensed apart from the project."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the reference data in ../shared/data are absent")
    return folder
