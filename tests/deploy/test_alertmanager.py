"""The example route on a real Alertmanager, fed by the shipped rules in a real Prometheus."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

from benchmarks import hosts
from deploy.generator import rules
from tests.support import fleet
from tests.support.ports import free_port
from tests.support.processes import ROOT, Prometheus, eventually, get, program


def receiver(messages):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            messages[self.path, message["groupLabels"]["run_id"]] = message
            self.send_response(200)
            self.end_headers()

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def test_each_run_gets_one_message_of_warnings_and_a_failure_goes_to_the_pager(node):
    messages, address = {}, f"127.0.0.1:{free_port()}"
    server = receiver(messages)
    config = (ROOT / "deploy/alertmanager/config.yaml").read_text()
    config = config.replace(":5001", f":{server.server_port}")
    (node.directory / "route.yaml").write_text(config.replace("30s", "1s").replace("5m", "1s"))
    node.start(
        program("prometheus-alertmanager"),
        f"--config.file={node.directory}/route.yaml",
        f"--storage.path={node.directory}/alertmanager",
        f"--web.listen-address={address}",
        "--cluster.listen-address=",
    )
    eventually(lambda: get(f"http://{address}/-/ready"))

    runs = {name: fleet.job(8, time.time() - 20, 8, name, run_id=name) for name in "ab"}
    for rank in (*runs["a"], *runs["b"]):
        rank.advance(time.time())
    runs["a"][1].ooms = runs["a"][2].ecc_errors = runs["b"][5].ooms = 1
    runs["b"][5].state, runs["b"][5].incident = "failed", {"kind": "oom", "place": "net.py:forward"}
    renderer = hosts.Renderer(node.directory)
    bodies = {name: renderer.body([r.snapshot(time.time()) for r in runs[name]]) for name in runs}
    job = hosts.serve(bodies, bodies.get)
    for target in job["static_configs"]:
        target["labels"] |= {"node": f"gpu-{target['labels']['instance']}", "pod": "p"}
    shipped = rules.filled({"intervalSeconds": 1, "restartSeconds": 1})
    alerting = {"alertmanagers": [{"static_configs": [{"targets": [address]}]}]}
    shipped = shipped.replace("{{ $externalURL }}", "http://prometheus.example")
    Prometheus(node, job, shipped, more={"alerting": alerting})

    def names():
        return {
            key: sorted(alert["labels"]["alertname"] for alert in message["alerts"])
            for key, message in list(messages.items())
        }

    expected = {
        ("/chat", "a"): ["TrainGpuEccError", "TrainOutOfMemory"],
        ("/chat", "b"): ["TrainOutOfMemory"],
        ("/pager", "b"): ["TrainRankFailed"],
    }
    eventually(lambda: names() == expected)
    server.shutdown()
    assert messages["/pager", "b"]["commonAnnotations"] == {
        "summary": "Run b: rank 5 on gpu-b (pod p) ran out of memory in net.py:forward, "
        "and the run has not restarted.",
        "description": "Read that rank's own output. To learn more, run: otel-train why "
        "--prometheus http://prometheus.example --run b",
    }
    advice = {alert["annotations"]["description"] for alert in messages["/chat", "a"]["alerts"]}
    assert any(text.startswith("Drain gpu-a, and resume from a checkpoint") for text in advice)
