"""The files that a rank writes again and again."""

import json
import os

from otel_train.export.directory import write_json
from otel_train.runtime.heartbeat import Heartbeat


def test_a_file_is_whole_when_the_system_takes_a_few_bytes_at_a_time(tmp_path, monkeypatch):
    value = {"losses": list(range(100))}
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda file, data, write=os.write: write(file, data[:7]))
        write_json(tmp_path / "file", value)
    assert [json.loads(path.read_text()) for path in tmp_path.iterdir()] == [value]


def test_a_beat_touches_the_file_or_makes_it_anew_until_the_heartbeat_stops(tmp_path):
    heartbeat = Heartbeat(path := tmp_path / "rank")
    for _ in range(2):
        heartbeat.beat()
        os.utime(path, (0, 0))
        heartbeat.beat()
        assert path.stat().st_mtime > 0
        path.unlink()
    heartbeat.stop()
    heartbeat.beat()
    assert not path.exists()
