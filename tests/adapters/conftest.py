import pytest
import ray

from tests import live


@pytest.fixture(autouse=True)
def groups_removed(cluster):
    """Adapters hand over bare placement groups, which are removed as the frameworks would remove them."""
    yield
    for entry in live.groups():
        if entry["name"].startswith("muster:"):
            ray.util.remove_placement_group(ray.util.get_placement_group(entry["name"]))
