import json
import platform
import re
import signal
import threading
import time

import pytest

from otel_train.core.evidence import Crash
from otel_train.core.incidents import Incident
from otel_train.core.records import Snapshot
from otel_train.core.timestamps import unix_time
from otel_train.export.incident_files import Contact, write_incidents
from otel_train.export.rank_files import RankFile
from otel_train.export.watchdog import Watchdog
from tests.support.incidents import why
from tests.support.processes import eventually
from tests.support.run_logs import strict_rows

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
        ("os._exit(3)", 3, "failed"),
        ("os._exit(143)", 143, "stopped"),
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
    main = "(otel_train.instrument(model, run_id='r', console=True), train(2), 1)[-1]"
    job = node.script(f"sys.exit({main})").finish(1)
    assert node.scrape().states() == {0: "failed"}
    assert ("r ended: 2 steps" in job.err, "finished" in job.err) == (True, False)


@GLIBC
@pytest.mark.parametrize(
    ("ending", "code", "state"),
    [
        ("sys.exit(main(1))", 1, "failed"),
        ("raise SystemExit(main(1))", 1, "failed"),
        ("sys.exit(main(0))", 0, "finished"),
        ("main(0); os._exit(0)", 0, "finished"),
    ],
)
def test_the_scrape_that_a_rank_lingers_for_has_its_true_state(node, ending, code, state):
    source = f"""
        import atexit, urllib.request
        atexit.register(time.sleep, 1)  # a slow teardown, which comes after our exit handler
        def main(status):
            otel_train.instrument(model, linger=300)
            train(2)
            urllib.request.urlopen(sys.argv[1]).read()
            print("ending", flush=True)
            return status
        {ending}
    """
    rank = node.script(source, node.url, KUBERNETES_SERVICE_HOST="127.0.0.1").wait_for("ending")
    with pytest.raises(Exception, match="timed out"):
        rank.wait(5)
    # A second rank is scraped all the way through its end.
    second = node.script(source, node.url, KUBERNETES_SERVICE_HOST="127.0.0.1")
    seen = set()

    def have_ended():
        seen.update(s.labels["state"] for s in node.scrape().select("train_run_state") if s.value)
        return None not in (rank.poll(), second.poll())

    eventually(have_ended)
    assert (rank.poll(), second.poll(), seen - {"running"}) == (code, code, {state})


@pytest.mark.parametrize(
    "ending",
    [
        "_exit(0)",
        "threading.Thread(target=os._exit, args=(0,)).start(); time.sleep(60)",
        "signal.signal(15, lambda *_: os._exit(0)); os.kill(os.getpid(), 15)",
    ],
)
def test_os_exit_with_status_0_finishes_the_run_and_loses_no_step(node, ending):
    source = "import signal, threading\nfrom os import _exit\n"
    source += "otel_train.instrument(model, run_id='r', log_dir='.')\n"
    node.script(f"{source}train(50)\n{ending}", cwd=node.directory).finish()
    rows = strict_rows(node.directory / "r" / "rank-0.jsonl")
    assert [row["global_step"] for row in rows if row["type"] == "step"] == list(range(1, 51))
    assert (rows[-1]["state"], node.scrape().states()) == ("finished", {0: "finished"})


def test_a_rank_whose_exit_status_never_comes_has_finished(node):
    source = """
        import atexit
        atexit.register(os._exit, 0)  # to skip a teardown that may hang
        otel_train.instrument(model)
        raise SystemExit
    """
    node.script(source).finish()
    assert node.scrape().states() == {0: "finished"}


def test_os_exit_in_an_except_block_names_the_error(node):
    source = "otel_train.instrument(model, run_id='r', log_dir='.')\n" + HANDLED + "os._exit(1)"
    node.script(source, cwd=node.directory).finish(1)
    assert "failed with ZeroDivisionError" in why(node.directory / "r")["r"]["verdict"]


def test_os_exit_ends_the_process_even_if_the_run_cannot_be_closed(node):
    source = "run = otel_train.instrument(model); train(2)\nwith run._monitor._lock: os._exit(0)"
    node.script(source).finish()
    assert node.scrape().states() == {0: "finished"}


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


def test_a_failure_shows_while_another_thread_holds_up_the_exit(node):
    rank = node.script("""
        import threading
        otel_train.instrument(model)
        threading.Thread(target=time.sleep, args=(300,)).start()
        raise torch.OutOfMemoryError
    """)
    scrape = node.scrape_when(lambda scrape: scrape.states() == {0: "failed"})
    assert (scrape.value("train_device_ooms_total"), rank.poll()) == (1, None)


HANDLED = "try: 1 / 0\nexcept ZeroDivisionError:\n    "
CAUGHT = "try: sys.exit(2)\nexcept SystemExit"
# A script's last lines, its exit status and its run's state.
ENDINGS = [
    (HANDLED + "run.close()", 0, "finished"),
    (HANDLED + "run.close()\nraise KeyError", 1, "finished"),
    (HANDLED + "run.close()\n    if run: raise", 1, "failed"),
    (HANDLED + "run.close()\n    code = 3\nsys.exit(code)", 3, "failed"),
    (CAUGHT + ": pass", 0, "finished"),
    (CAUGHT + " as error: kept = error", 0, "finished"),
    (CAUGHT + ": pass\nraise SystemExit(0)", 0, "finished"),
    (CAUGHT + " as error:\n    kept = error\n    raise", 2, "failed"),
    (HANDLED + "sys.excepthook(*sys.exc_info())", 0, "finished"),
]


def test_the_log_the_console_and_the_endpoint_agree_with_how_the_script_ended(node):
    source = """
        import json
        statuses = []
        # Forked, so that torch is imported once. Each child ends as the script would.
        for index, ending in enumerate(json.loads(sys.argv[1])):
            if not (child := os.fork()):
                run = otel_train.instrument(model, run_id=f"r{index}", log_dir=".", console=True)
                exec(ending)
                break
            statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        else:
            print(statuses)
    """
    endings, statuses, states = map(list, zip(*ENDINGS, strict=True))
    job = node.script(source, json.dumps(endings), cwd=node.directory).finish()
    assert json.loads(job.out) == statuses
    expected = {f"r{index}": state for index, state in enumerate(states)}
    logs = {name: strict_rows(node.directory / name / "rank-0.jsonl") for name in expected}
    assert {name: rows[-1]["state"] for name, rows in logs.items()} == expected
    # The console speaks before the exit status is known.
    unknown = {f"r{i}": "ended" for i, ending in enumerate(endings) if "SystemExit(" in ending}
    assert dict(re.findall(r"(?m)^(r\d+) (\w+): 0 steps", job.err)) == expected | unknown
    shown = [sample.labels for sample in node.scrape().select("train_run_state") if sample.value]
    assert {labels["run_id"]: labels["state"] for labels in shown} == expected


def test_the_endpoint_ends_the_log_of_a_rank_that_could_not(node):
    endings = {
        "os.kill(os.getpid(), 15)": ["stopped"],
        "os.kill(os.getpid(), 9)": ["lost"],
        "sys.exit(143)": ["stopped"],
    }
    if platform.libc_ver()[0] == "glibc":
        endings["raise SystemExit(3)"] = ["finished", "failed"]
    source = """
        import pathlib
        for index, ending in enumerate(sys.argv[1:]):
            if not os.fork():
                otel_train.instrument(model, run_id=f"r{index}", log_dir=".")
                train(3)
                files = pathlib.Path()
                own = f"rank-{os.getpid()}-*.incidents"
                while not any("rank-0.jsonl" in file.read_text() for file in files.rglob(own)):
                    time.sleep(0.1)
                log = files / f"r{index}" / "rank-0.jsonl"
                while not log.exists() or log.read_text().count('"step"') < 3:
                    time.sleep(0.1)
                exec(ending)
        for _ in sys.argv[1:]:
            os.wait()
    """
    node.script(source, *endings, cwd=node.directory).finish()
    for index, states in enumerate(endings.values()):
        path = node.directory / f"r{index}" / "rank-0.jsonl"
        eventually(lambda p=path, s=states: strict_rows(p)[-1].get("state") == s[-1], 30)
        ends = [row for row in strict_rows(path) if row["type"] == "end"]
        assert [(row["state"], row["global_step"]) for row in ends] == [(s, 3) for s in states]


def test_the_endpoint_adds_nothing_to_a_log_in_which_a_restart_has_begun(tmp_path):
    logs = [tmp_path / "shared.jsonl", tmp_path / "own.jsonl"]
    files = [RankFile(tmp_path) for _ in range(3)]
    for started, (file, log) in enumerate(zip(files, [*logs, logs[0]], strict=True), 1):
        log.write_text("")
        file.write(Snapshot({"run_id": "toy", "rank": "0"}, start_time=started))
        write_incidents(file.path, Contact(log_path=str(log)), [], None)
    for file in files[:2]:
        file.release()
    written_at = time.time()
    time.sleep(1)
    Watchdog(tmp_path).poll({file.name for file in files}, {files[2].name})
    crash, end = eventually(lambda: strict_rows(logs[1]))
    files[2].release()
    assert (crash["kind"], end["state"]) == ("crash", "lost")
    assert unix_time(end["created_at"]) < written_at + 0.5 and not logs[0].read_text()


@pytest.mark.parametrize("rows_logged", [0, 1, 2])
def test_a_failure_is_in_the_log_once_wherever_a_signal_cut_its_logging(tmp_path, rows_logged):
    crash = Incident(
        "crash", 5, "A peer has gone.", time.time(), Crash(from_peer=True), id="1", pid=7
    )
    own = [crash.to_row(time.time()), {"type": "end", "state": "failed"}][:rows_logged]
    (log := tmp_path / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))
    file = RankFile(tmp_path)
    file.write(Snapshot({"run_id": "toy", "rank": "0"}, state="failed"))
    write_incidents(file.path, Contact(log_path=str(log)), [crash], None)
    file.release()
    watchdog, threads = Watchdog(tmp_path), set(threading.enumerate())
    watchdog.poll({"other"}, {"other"})
    watchdog.poll({file.name}, set())
    for thread in set(threading.enumerate()) - threads:
        thread.join()
    logged, end = strict_rows(log)
    assert (logged["evidence"], end["state"]) == ({"from_peer": True}, "failed")
