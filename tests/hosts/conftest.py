import os

# scripts/test-hosts sets this, since these tests need root and take minutes.
collect_ignore_glob = [] if os.environ.get("ON_TEST_HOSTS") else ["test_*.py"]
