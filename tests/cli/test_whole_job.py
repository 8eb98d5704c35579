"""What `why` asks, and of whom, when it is given a Prometheus, a name or hosts with odd clocks."""

import contextlib
import json
import socket
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from otel_train.cli import main, ranks
from otel_train.core.catalogue import METRICS, points
from otel_train.core.evidence import Crash, Raised, Stall
from otel_train.core.incidents import Incident
from otel_train.core.rank_state import RankState, to_document
from otel_train.core.stacks import Frame
from otel_train.core.timestamps import timestamp
from tests.support import fleet
from tests.support.incidents import why
from tests.support.ports import free_port
from tests.support.processes import ROOT, Prometheus, Scrape, eventually, fresh_node, get
from tests.support.promtool import page_of

TOKEN = "s3cr3t-t0ken"
PLACE = Frame("data.py", 88, "read_shard")


@contextlib.contextmanager
def server(answer, address=("127.0.0.1", 0)):
    """`answer` takes a request, and gives a status, a body and any headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            served.requests.append(self)
            status, body, *headers = answer(self)
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body.encode())

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(address, Handler) as served:
        served.requests, served.address = [], f"{address[0]}:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield served
        finally:
            served.shutdown()


def endpoint(number, clock=0, run_id="job", stalls=None, fails=None):
    """One of three ranks. It took its last step 60 s ago, and `fails` that many seconds later."""
    began = time.time() + clock - 300
    rank = fleet.Rank(number, 3, began, f"pod-{number}", run_id, pp=1)
    rank.advance(began + 240)
    incidents = []
    if stalls:
        stall = Stall(waits_for_ranks=stalls == "effect")
        incidents.append(Incident("stall", 120, "", began + 240, stall, PLACE, id="1"))
        rank.held_in, rank.busy_share, rank.incident = "data", 0, incidents[0].labels
    if fails is not None:
        crash = Crash(fatal=True, exception=Raised(type=f"Error{number}"))
        incidents.append(Incident("crash", 120, "", began + 240 + fails, crash, PLACE, id="1"))
        rank.state = "failed"

    def answer(request):
        rank.advance(now := time.time() + clock)
        snapshot = rank.snapshot(now)
        if request.path == "/incidents":
            state = RankState(snapshot, incidents, seen_at=rank.published_at)
            return 200, json.dumps(to_document([state]) | {"sent_at": timestamp(now)})
        return 200, page_of([snapshot]), ("Content-Type", "text/plain; version=0.0.4")

    return answer


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr("otel_train.cli.endpoints.READING_SECONDS", 0)
    # These servers are threads of the test's own process, which a busy machine may hold up.
    monkeypatch.setattr("otel_train.cli.endpoints._TIMEOUT_SECONDS", 60)
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(server(*arguments))


@pytest.mark.parametrize("clocks", [(0, 0, 0), (90, 0, 0), (0, -3600, 0), (-90, 3600, 0)])
def test_clocks_change_neither_a_hang_nor_the_first_failure(serve, clocks):
    roles, delays = ("effect", "cause", "effect"), (9, 0, 5)
    hung = [serve(endpoint(n, clocks[n], stalls=roles[n])).address for n in range(3)]
    began = time.time()
    run = why(*hung)["job"]
    sentence, _, rest = run["verdict"].partition(" for ")
    assert sentence == "Rank 1 on pod-1 has been in `read_shard` (data.py:88)"
    assert 59 <= int(rest.split()[0]) <= 62 + time.time() - began
    assert run["findings"][0]["affected_ranks"] == [0, 2]
    failed = [serve(endpoint(n, clocks[n], fails=delays[n])).address for n in range(3)]
    current = [f for f in why(*failed)["job"]["findings"] if f["section"] == "current"]
    assert [finding["ranks"] for finding in current] == [[1], [2], [0]]


def test_a_name_means_all_its_addresses_of_one_family(serve, monkeypatch, capsys):
    port, look_up = free_port(), socket.getaddrinfo
    names = {"workers": ["127.0.0.1", "127.0.0.2", "127.0.0.3", "::1"], "one": ["::1", "127.0.0.2"]}
    for number in range(3):
        serve(endpoint(number, stalls="cause"), (f"127.0.0.{number + 1}", port))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(
        "socket.getaddrinfo",
        lambda host, *rest, **more: [
            found for each in names.get(host, [host]) for found in look_up(each, *rest, **more)
        ],
    )
    for name, missing in (("workers", []), ("one", [0, 2]), ("localhost", [1, 2])):
        assert main(["why", "--json", f"{name}:{port}"]) == 0
        answer = json.loads(capsys.readouterr().out)
        assert (answer["runs"][0]["missing_ranks"], answer["problems"]) == (missing, [])


def test_check_fails_where_no_rank_reports(serve):
    address = serve(lambda _: (200, "")).address
    assert (main(["why", address]), main(["why", "--check", address])) == (0, 1)


def test_the_parser_agrees_with_prometheus_clients():
    text = (ROOT / "tests" / "data" / "golden-scrape.txt").read_text()
    text = text.replace('host="h"', r'host="a\\n\"} 1,b=\"\n é"').replace("\n", "\r\n")
    [snapshot] = [replace(found, layout_settled=True) for found in ranks.parse(text)]
    ours = {
        (metric.prometheus_name, frozenset({**snapshot.labels, **own}.items()), value)
        for metric in METRICS
        for own, value in points(metric, snapshot)
    }
    samples = [s for s in Scrape(text.replace("\r", "")).samples if s.name != "target_info"]
    assert ours == {(s.name, frozenset(s.labels.items()), s.value) for s in samples}


def scraping(node, addresses):
    targets = [
        {"targets": [address], "labels": {"namespace": "ml", "node": f"gpu-{n}", "pod": f"pod-{n}"}}
        for n, address in enumerate(addresses)
    ]
    return Prometheus(node, {"job_name": "train", "static_configs": targets})


def test_it_asks_only_the_runs_addresses_and_gives_the_token_only_to_prometheus(serve, monkeypatch):
    roles = ("effect", "cause", "effect")
    answers = [endpoint(n, 3600 * n, stalls=role) for n, role in enumerate(roles)]
    pods = [serve(lambda request, n=n: answers[n](request)) for n in range(3)]
    bystander, elsewhere = serve(endpoint(0, run_id="other")), serve(endpoint(1))
    with fresh_node() as node:
        prometheus = scraping(node, [pod.address for pod in (*pods, bystander)])
        eventually(lambda: len(prometheus.query("count by (instance) (train_run_state)")) == 4)

        def guard(request):
            if request.headers["Authorization"] != f"Bearer {TOKEN}":
                return 401, ""
            form = f"?{request.body.decode()}" if request.body else ""
            return 200, get(f"{prometheus.url}{request.path}{form}")

        monkeypatch.setenv("OTEL_TRAIN_PROMETHEUS_TOKEN", f"{TOKEN}\n")
        arguments = "--prometheus", serve(guard).address, "--run", "job"
        assert why(*arguments)["job"]["verdict"].startswith(
            "Rank 1 on gpu-1 has been in `read_shard` (data.py:88) for "
        )
        # Prometheus has yet to notice that one address has a new owner, and that another redirects.
        moved = (302, "", ("Location", f"http://{elsewhere.address}/metrics"))
        for number, new in ((0, endpoint(0, run_id="new")), (1, lambda _: moved)):
            answers[number] = lambda r, new=new, old=answers[number]: (new if is_ours(r) else old)(
                r
            )
        runs = why(*arguments)
    assert list(runs) == ["job"]
    assert runs["job"]["verdict"].startswith("Rank 1 on gpu-1 has been in `read_shard` (data.py) ")
    assert "Only metrics are known of ranks 0 and 1." in runs["job"]["findings"][-1]["sentence"]
    assert not elsewhere.requests
    assert not any(map(is_ours, bystander.requests))
    assert not any("Authorization" in request.headers for pod in pods for request in pod.requests)


def is_ours(request):
    return request.headers["User-Agent"] == "otel-train"


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((401, ""), "answered 401 Unauthorized. Check the token in OTEL_TRAIN_PROMETHEUS_TOKEN."),
        ((422, json.dumps({"error": f"too many samples for {TOKEN}"})), "too many samples for ***"),
        ((404, "<html>"), "answered 404 Not Found. Check the address"),
        ((200, "<html>"), "not from Prometheus's API"),
        ((200, '{"data": {}}'), "not from Prometheus's API"),
        ((302, "", ("Location", "/login?next=x")), "redirects to /login, which is not followed"),
    ],
)
def test_a_prometheus_that_refuses(serve, monkeypatch, capsys, answer, words):
    monkeypatch.setenv("OTEL_TRAIN_PROMETHEUS_TOKEN", TOKEN)
    prometheus = serve(lambda _: answer)
    assert main(["why", "--prometheus", prometheus.address, "--run", "job"]) == 2
    assert words in capsys.readouterr().err
    assert len(prometheus.requests) == 1


def test_a_prometheus_that_is_silent_or_not_there(monkeypatch, capsys):
    monkeypatch.setattr("otel_train.cli.prometheus.FIRST_TIMEOUT_SECONDS", 0.2)
    arguments = ["top", "--run", "job", "--prometheus", f"127.0.0.1:{(port := free_port())}"]
    assert main(arguments) == 2
    assert "Connection refused" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", port)):
        assert main(arguments) == 2
    assert "did not answer within 200 ms" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "token", "words"),
    [
        (["--run", "job", "--namespace", "ml"], "", "--namespace needs --prometheus URL"),
        (["--run", "job", "gpu-1"], "", "leave out 'gpu-1'"),
        (["--prometheus", "127.0.0.1", "gpu-1"], "", "leave out 'gpu-1'"),
        (["--prometheus", "ftp://127.0.0.1"], "", "is no address of a Prometheus"),
        (["--prometheus", f"http://me:{TOKEN}@127.0.0.1"], "", "takes no user or password"),
        (["--prometheus", "127.0.0.1"], f"{TOKEN}\nmore", "must hold only the token"),
    ],
)
def test_bad_arguments(monkeypatch, capsys, arguments, token, words):
    monkeypatch.setenv("OTEL_TRAIN_PROMETHEUS_TOKEN", token)
    assert main(["why", *arguments]) == 2
    assert words in (err := capsys.readouterr().err)
    assert TOKEN not in err
