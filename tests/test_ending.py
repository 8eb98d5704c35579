import platform
import signal

import pytest

GLIBC = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's on_exit")


@pytest.mark.parametrize(
    ("ending", "code", "state"),
    [
        ("pass", 0, "finished"),
        ("1 / 0", 1, "failed"),
        ("sys.excepthook = lambda *_: None; 1 / 0", 1, "failed"),
        ("sys.exit(3)", 3, "failed"),
        pytest.param("raise SystemExit(3)", 3, "failed", marks=GLIBC),
        pytest.param("exit(143)", 143, "stopped", marks=GLIBC),
        ("try: sys.exit(3)\nexcept SystemExit: train(1)", 0, "finished"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "stopped"),
        ("os.kill(os.getpid(), 15); time.sleep(60)", -signal.SIGTERM, "stopped"),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, "lost"),
    ],
)
def test_the_endpoint_outlives_the_rank_and_says_how_it_ended(node, ending, code, state):
    node.script(f"otel_train.instrument(model)\ntrain(2)\n{ending}").finish(code)
    assert node.scrape().states() == {0: state}


@GLIBC
def test_the_status_that_main_returns_is_seen(node):
    node.script("sys.exit((otel_train.instrument(model), train(2), 1)[-1])").finish(1)
    assert node.scrape().states() == {0: "failed"}


def test_sigterm_ends_a_rank_that_holds_the_gil(node):
    rank = node.script("""
        import ctypes
        otel_train.instrument(model)
        print("blocked", flush=True)
        while True:
            ctypes.PyDLL(None).system(b"exec sleep 5")
    """).wait_for("blocked")
    rank.terminate()
    rank.finish(-signal.SIGTERM, seconds=60)
    assert node.scrape().states() == {0: "stopped"}


def test_the_scripts_own_signal_handlers_work_as_they_did(node):
    rank = node.script("""
        import signal
        run = otel_train.instrument(model)
        assert signal.signal(15, lambda *_: print("handled")) == signal.SIG_DFL
        os.kill(os.getpid(), 15)
        run.close()
        os.kill(os.getpid(), 15)
        otel_train.instrument(model)
        os.kill(os.getpid(), 15)
    """).finish()
    assert rank.out.split() == ["handled"] * 3


def test_a_forked_worker_neither_reports_nor_keeps_a_dead_rank_alive(node):
    node.script("""
        import multiprocessing
        otel_train.instrument(model)
        fork = multiprocessing.get_context("fork")
        stopped = fork.Process(target=time.sleep, args=(60,))
        stopped.start()
        time.sleep(0.5)
        stopped.terminate()
        stopped.join()
        fork.Process(target=lambda: (train(5), time.sleep(8))).start()
        time.sleep(1)
        os.kill(os.getpid(), 9)
    """).finish(-signal.SIGKILL)
    scrape = node.scrape()
    assert (scrape.states(), scrape.value("train_steps_total")) == ({0: "lost"}, 0)


def test_under_kubernetes_a_scraped_rank_waits_for_one_more_scrape(node):
    rank = node.script(
        """
        import urllib.request
        run = otel_train.instrument(model, linger=300)
        urllib.request.urlopen(sys.argv[1]).read()
        time.sleep(0.5)
        train(1)
        print("closing", flush=True)
        """,
        node.url,
        KUBERNETES_SERVICE_HOST="127.0.0.1",
    ).wait_for("closing")
    with pytest.raises(Exception, match="timed out"):
        rank.wait(5)
    node.scrape_when(lambda scrape: scrape.states() == {0: "finished"} and rank.poll() == 0)
    assert "OTEL_EXPORTER_PROMETHEUS_HOST=0.0.0.0" in rank.err


def test_a_rank_that_nothing_has_scraped_does_not_wait(node):
    source = "otel_train.instrument(model, linger=3000)"
    node.script(source, KUBERNETES_SERVICE_HOST="127.0.0.1").finish(seconds=120)
