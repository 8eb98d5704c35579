"""A job on three hosts, and a fourth that has Prometheus, Alertmanager and the on-call."""

import json
import os
import shlex
import signal
import sys
import urllib.parse
from pathlib import Path

import yaml

from tests.support import boards, garbage
from tests.support.cluster import output
from tests.support.processes import ROOT, Store, eventually

HERE = Path(__file__).parent
BIN = Path(sys.executable).parent
RUN = "job"
SCRAPE_SECONDS = 3
THRESHOLDS = {
    "intervalSeconds": 3,
    "windowSeconds": 20,
    "stallSeconds": 24,
    "confirmSeconds": 3,
    "restartSeconds": 9,
}


class Monitoring(Store):
    """Debian's Prometheus with the chart's rules, and its Alertmanager with the example's route."""

    def __init__(self, host, targets, folder, thresholds):
        super().__init__(f"http://{host.address}:9090")
        self._host, self._messages = host, folder / "messages.jsonl"
        values = {f"thresholds.{name}": value for name, value in (THRESHOLDS | thresholds).items()}
        values |= {"rules.prometheusUrl": self.url, "prometheusRelease": "stack"}
        chart = output(
            *("helm", "template", ROOT / "deploy/helm/otel-train"),
            *("--show-only", "templates/prometheusrule.yaml"),
            *(f"--set={name}={value}" for name, value in values.items()),
        )
        (folder / "rules.json").write_text(json.dumps(yaml.safe_load(chart)["spec"]))
        config = {
            "global": {"scrape_interval": f"{SCRAPE_SECONDS}s"},
            "rule_files": ["rules.json"],
            "scrape_configs": [{"job_name": "otel-train", "static_configs": targets}],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": ["127.0.0.1:9093"]}]}]},
        }
        (folder / "prometheus.json").write_text(json.dumps(config))
        route = (ROOT / "deploy/alertmanager/config.yaml").read_text()
        (folder / "route.yaml").write_text(route.replace("30s", "1s").replace("5m", "1s"))
        host.start([sys.executable, HERE / "pager.py"], log=self._messages)
        alertmanager = f"--config.file={folder}/route.yaml", f"--storage.path={folder}/alerts"
        host.start(["/usr/bin/prometheus-alertmanager", *alertmanager, "--cluster.listen-address="])
        files = f"--config.file={folder}/prometheus.json", f"--storage.tsdb.path={folder}/data"
        host.start(["/usr/bin/prometheus", *files], garbage.GO, folder / "prometheus.log")

    def api(self, path, **parameters):
        url = f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        return json.loads(self._host.get(url, 60))["data"]

    def received(self, path):
        """The alerts that have come to the pager or to the chat, each once."""
        messages = map(json.loads, self._messages.read_text().split("\n")[:-1])
        alerts = (alert for m in messages if m["path"] == path for alert in m["alerts"])
        return list({alert["fingerprint"]: alert for alert in alerts}.values())

    def table(self, board, title, *labels):
        """The rows that a board's table shows, as these labels of its first column."""
        target = {"expr": boards.expression_of(board, title, "table"), "instant": True}
        rows = boards.ask(self, target, RUN, scrape_seconds=SCRAPE_SECONDS)
        return [tuple(row["metric"].get(label) for label in labels) for row in rows]


class Site:
    """Rank n runs in the pod job-n on the node gpu-n, beside a sidecar."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        self.hosts = [cluster.add(f"{RUN}-{number}") for number in range(3)]
        self._launchers = []

    def start(self, *, timeout=600, restarts=0, clocks=(0, 0, 0), **thresholds):
        """`timeout` is that of the collectives, and `clocks` are how far the hosts' are ahead."""
        targets = []
        for number, (host, ahead) in enumerate(zip(self.hosts, clocks, strict=True)):
            env = {
                "PYTHONPATH": str(ROOT),
                "OMP_NUM_THREADS": "1",
                "OTEL_METRICS_EXPORTER": "prometheus",
                "OTEL_EXPORTER_PROMETHEUS_HOST": "0.0.0.0",
                "OTEL_TRAIN_RUN_ID": RUN,
                "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
                **(self._clock_set_ahead(ahead) if ahead else {}),
            }
            host.start([BIN / "otel-train", "serve"], env, self.folder / f"sidecar-{number}.log")
            launcher = [
                *(BIN / "torchrun", "--nnodes=3", f"--max-restarts={restarts}"),
                f"--rdzv-endpoint={RUN}-0:29400",
                # torchrun's elastic rendezvous itself needs clocks that agree.
                f"--node-rank={number}" if any(clocks) else "--rdzv-backend=c10d",
                *(HERE / "train.py", self.folder, timeout),
            ]
            self._launchers.append(host.start(launcher, env, self.folder / f"train-{number}.log"))
            labels = {"namespace": "ml", "endpoint": "otel-train", "node": f"gpu-{number}"}
            targets.append(
                {"targets": [f"{host.address}:9464"], "labels": labels | {"pod": host.name}}
            )
        self.monitoring = Monitoring(self.cluster.monitor, targets, self.folder, thresholds)
        return self

    def figure(self, query):
        return self.monitoring(query).get(None, 0)

    def wait_for_steps(self, count=20):
        """Until every rank has been scraped, and the run has taken this many more."""
        steps = "min(train_steps_total) and on () count(train_steps_total) == 3"
        first = eventually(lambda: self.figure(steps), 240)
        eventually(lambda: self.figure(steps) >= first + count, 120)
        eventually(lambda: self.figure("max(run:train_ranks:complete)"))
        return self

    def order(self, fault, rank):
        (order := self.folder / f"{fault}-{rank}").touch()
        return order

    def evict(self, number):
        """As the kubelet does, it sends SIGTERM to the container's first process."""
        pid = self._launchers[number].pid
        os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), signal.SIGTERM)

    def delete_pods(self):
        for host in self.hosts:
            host.kill(silently=False)
        eventually(lambda: not self.figure("sum(up)"))

    def alert(self, name, path="/pager"):
        """Waits for it to come."""

        def find():
            return [a for a in self.monitoring.received(path) if a["labels"]["alertname"] == name]

        return eventually(find, 180)[0]

    def pages(self):
        """The name of each so far, and the node that it blames."""
        labels = (alert["labels"] for alert in self.monitoring.received("/pager"))
        return [(own["alertname"], own.get("node")) for own in labels]

    def why(self, alert=None):
        """The answer to the very command that the alert gives."""
        command = f"otel-train why --prometheus {self.monitoring.url} --run {RUN}"
        if alert is not None:
            command = alert["annotations"]["description"].partition(" run: ")[2]
        name, *words = shlex.split(command)
        done = self.cluster.monitor.run([BIN / name, *words, "--json"], {"PYTHONPATH": str(ROOT)})
        assert done.returncode == 0, done.stderr
        print(done.stdout)
        [run] = json.loads(done.stdout)["runs"]
        return run

    def _clock_set_ahead(self, seconds):
        library = self.folder / f"clock{seconds}.so"
        output("gcc", "-shared", "-fPIC", "-o", library, HERE / "clock.c")
        return {"LD_PRELOAD": str(library), "CLOCK_AHEAD": str(seconds)}
