"""Turns a Python that is starting up into the server of tests/support/forks.py.

Each fork returns from here, and the interpreter goes on to run the job as its main program.
"""

import os
import socket
import sys

from tests.support import forks

sys.path.remove(os.path.dirname(__file__))
forks.import_and_serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
