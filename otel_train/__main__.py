import sys

from otel_train.cli import main

sys.exit(main())
