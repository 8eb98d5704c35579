"""A line of ours is in the job's output once, wherever the script sends its logging."""

import io
import logging
import sys

import pytest
from rich.logging import RichHandler

from otel_train.core import messages

HANDLERS = {
    "stdout": lambda: logging.StreamHandler(sys.stdout),
    "stderr": lambda: logging.StreamHandler(sys.stderr),
    "a stdout that has since been replaced": lambda: logging.StreamHandler(sys.__stdout__),
    "rich": RichHandler,
    "elsewhere": lambda: logging.StreamHandler(io.StringIO()),
    "nowhere": logging.NullHandler,
}


@pytest.mark.parametrize("threshold", [logging.INFO, logging.ERROR])
@pytest.mark.parametrize("name", HANDLERS)
def test_a_line_is_printed_once(capfd, caplog, monkeypatch, name, threshold):
    caplog.set_level(logging.INFO)
    (handler := HANDLERS[name]()).setLevel(threshold)
    monkeypatch.setattr(logging.getLogger(), "handlers", [handler])
    messages.announce("hello")
    assert "".join(capfd.readouterr()).count("hello") == 1
