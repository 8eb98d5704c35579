"""A rank that SIGABRT ends, as NCCL's watchdog does, before it can publish anything."""

import signal
import sys

import pytest

from tests.support.incidents import why
from tests.support.processes import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the handler is Linux's alone")

JOB = """
    import ctypes, faulthandler, resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    otel_train.instrument(model).close()
    run = otel_train.instrument(model, run_id="r", log_dir=sys.argv[1])
    train(3)
    while not os.path.exists(sys.argv[1] + "/go"):
        time.sleep(0.02)
    train(4)
    def launch(message):
        raise torch.AcceleratorError(message)
"""


def ending(node, source, code):
    """Gives the job, and the first finding of its log."""
    job = node.script(JOB + source, node.directory)

    def knows_the_log():
        return any("rank-0.jsonl" in p.read_text() for p in node.directory.rglob("*.incidents"))

    log = node.directory / "r" / "rank-0.jsonl"
    eventually(lambda: knows_the_log() and '"type":"step"' in log.read_text())
    (node.directory / "go").touch()
    job.finish(code)
    eventually(lambda: '"type":"end"' in log.read_text())
    return job, why(log.parent)["r"]["findings"][0]


def test_a_devices_error_is_kept_though_the_rank_is_aborted_as_the_stack_unwinds(node):
    source = """
    try:
        launch("CUDA error: device-side assert triggered")
    finally:
        os.abort()
    """
    _, finding = ending(node, source, -signal.SIGABRT)
    assert finding["sentence"].startswith("The process failed with AcceleratorError in `launch`")
    assert finding["evidence"]["exception"]["message"].endswith("device-side assert triggered")
    assert (finding["global_step"], node.scrape().states()) == (7, {0: "failed"})


def test_an_uncaught_error_is_kept_though_the_rank_is_killed_as_it_is_printed(node):
    source = """
    class Stderr:
        def write(self, text):
            os.kill(os.getpid(), 9)
    sys.stderr = Stderr()
    raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED")
    """
    _, finding = ending(node, source, -signal.SIGKILL)
    assert "failed with RuntimeError" in finding["sentence"] and finding["global_step"] == 7


def test_an_abort_reaches_faulthandler_and_is_not_put_down_to_an_error_that_was_survived(node):
    source = """
    try:
        launch("CUDA error: invalid configuration argument")
    except RuntimeError:
        ctypes.CDLL(None).abort()
    """
    job, finding = ending(node, source, -signal.SIGABRT)
    assert job.err.count("Fatal Python error: Aborted") == 1
    assert finding["sentence"].startswith("The process was aborted with SIGABRT")
    assert "stderr" in finding["advice"] and node.scrape().states() == {0: "lost"}
