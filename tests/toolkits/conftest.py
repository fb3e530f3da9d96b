import os

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"  # Every model here is built on the spot.


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("error:.*cannot be fused"), append=False)
