import socket
from importlib import metadata

import pytest

from otel_train.cli import main
from tests.support.collectors import COLLECTORS, REQUESTS, Reply
from tests.support.ports import free_port


def doctor(capsys):
    code = main(["doctor"])
    return code, [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_a_sound_machine_passes(node, capsys):
    code, lines = doctor(capsys)
    assert code == 0
    assert f"ok port http://localhost:{node.port}/metrics is free" in lines


@pytest.mark.parametrize(
    ("variables", "mend"),
    [
        ({"OTEL_TRAIN_PEAK_FLOPS": "fast"}, "OTEL_TRAIN_PEAK_FLOPS"),
        ({"OTEL_TRAIN_RUNTIME_DIR": "/dev/null/x"}, "Point OTEL_TRAIN_RUNTIME_DIR"),
        ({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, "OTEL_EXPORTER_PROMETHEUS_HOST=0.0.0.0"),
        ({"OTEL_METRICS_EXPORTER": "otlp"}, "Start the collector"),
    ],
)
def test_each_fault_fails_with_its_mend(node, monkeypatch, capsys, variables, mend):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    code, lines = doctor(capsys)
    assert (code, [mend in line for line in lines if line.startswith("FAIL")]) == (1, [True])


@pytest.mark.parametrize(
    ("protocol", "status"), [("http/protobuf", 404), ("grpc", "UNIMPLEMENTED")]
)
def test_it_finds_the_signal_that_a_collector_has_no_pipeline_for(
    node, monkeypatch, capsys, protocol, status
):
    def answer(request):
        return Reply(status) if isinstance(request, REQUESTS["/v1/logs"]) else Reply()

    with COLLECTORS[protocol](answer=answer) as (url, received):
        for signal in ("METRICS", "TRACES", "LOGS"):
            monkeypatch.setenv(f"OTEL_{signal}_EXPORTER", "otlp")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        code, lines = doctor(capsys)
    (failure,) = (line for line in lines if line.startswith("FAIL"))
    assert code == 1 and failure.startswith("FAIL OTLP logs") and "no logs pipeline" in failure
    assert "ok OTLP traces the collector takes traces" in lines
    assert [request.ByteSize() for _, request in received] == [0, 0, 0]


def test_a_taken_port_is_a_note_and_an_old_package_a_failure(node, monkeypatch, capsys):
    real = metadata.version
    monkeypatch.setattr(
        metadata, "version", lambda name: "2.3.1" if name == "torch" else real(name)
    )
    with socket.create_server(("127.0.0.1", node.port)):
        _, lines = doctor(capsys)
    assert "FAIL versions torch is 2.3.1. Run: pip install 'torch>=2.4'" in lines
    assert any(line.startswith(f"note port Port {node.port} is taken") for line in lines)


def test_it_says_which_patches_are_off_or_do_not_fit_this_torch(node, monkeypatch, capsys):
    monkeypatch.setenv("OTEL_TRAIN_DISABLE", "gc,grpahs")
    monkeypatch.delattr("torch.distributed.Work.wait")
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("turns gc off", "'grpahs'", "has no Work.wait"))
