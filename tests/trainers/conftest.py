import os

# scripts/test-trainers sets this, in the environment that holds the trainers.
collect_ignore_glob = [] if os.environ.get("WITH_TRAINERS") else ["test_*.py"]


def pytest_collection_modifyitems(config, items):
    """A case marked `slow` runs only with `scripts/test-trainers --all`."""
    if os.environ.get("WITH_TRAINERS") == "few":
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
