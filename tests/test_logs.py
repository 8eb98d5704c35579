import logging
import re
import socket

import pytest

import otel_train
from otel_train import logs
from tests.support.models import Gpt

HOST = socket.gethostname()
logger = logging.getLogger("script")


@pytest.fixture(autouse=True)
def _root_logger_restored():
    root = logging.getLogger()
    level, handlers = root.level, root.handlers[:]
    yield
    root.setLevel(level)
    root.handlers[:] = handlers


def become(monkeypatch, rank):
    for name, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 8}.items():
        monkeypatch.setenv(name, str(value))


def messages(capsys):
    return re.findall(r"script: (.*)", capsys.readouterr().err)


def test_every_line_is_prefixed_with_what_is_known(monkeypatch):
    become(monkeypatch, 5)
    record = logging.makeLogRecord({"msg": "100%\n%s", "args": None})
    assert logs.RankFormatter().format(record) == f"[rank=5|{HOST}] 100%\n[rank=5|{HOST}] %s"
    otel_train.instrument(Gpt(), parallel={"dp": (1, 2), "pp": (0, 2), "tp": (1, 2), "ep": (1, 2)})
    lines = logs.RankFormatter().format(record).splitlines()
    assert lines == [f"[DP=1|PP=0|TP=1|EP=1|{HOST}] {text}" for text in ("100%", "%s")]


def test_rank_0_and_the_rest_have_levels_of_their_own(monkeypatch, capsys):
    logs.configure("debug", "error")
    logs.configure("info", logging.WARNING)
    for rank in (0, 3):
        become(monkeypatch, rank)
        for level in (logging.DEBUG, logging.INFO, logging.WARNING):
            logger.log(level, "%s %s", rank, level)
    assert messages(capsys) == ["0 20", "0 30", "3 30"]
    with pytest.raises(ValueError, match="replica_level"):
        logs.configure("info", "loud")


def test_log_rank_speaks_from_the_chosen_rank_alone(monkeypatch, capsys):
    logs.configure()
    for rank in range(4):
        become(monkeypatch, rank)
        logs.log_rank(logger, logging.INFO, f"default on {rank}")
        logs.log_rank(logger, logging.INFO, f"chosen on {rank}", rank=2)
    assert messages(capsys) == ["default on 0", "chosen on 2"]


def test_warn_once(caplog):
    for message in ("50% done", "other", "50% done"):
        logs.warn_once(logger, message)
    assert caplog.messages == ["50% done", "other"]
