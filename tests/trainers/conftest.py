import os

# scripts/test-trainers sets this, in the environment that holds the trainers.
collect_ignore_glob = [] if os.environ.get("WITH_TRAINERS") else ["test_*.py"]
