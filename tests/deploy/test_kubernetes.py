import json
import os
import re
import shutil
from pathlib import Path

import pytest
import yaml

from deploy.generator import rules
from tests.support.boards import BOARDS
from tests.support.cluster import Cluster
from tests.support.incidents import output_of
from tests.support.manual import commands
from tests.support.ports import free_port
from tests.support.processes import ROOT, Prometheus, eventually, fresh_node, program

EXAMPLES = ROOT / "deploy" / "kubernetes"
HANGS = """
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    otel_train.instrument(model)
    train(5)
    def tokenize():
        time.sleep(600)
    if os.environ["RANK"] == "1":
        tokenize()
    train(5)
"""


def documents(name):
    return list(yaml.safe_load_all((EXAMPLES / name).read_text()))


def job_set_of(runtime):
    spec = runtime["spec"]["template"]["spec"]
    return {**documents("jobset.yaml")[0], "spec": spec}


@pytest.fixture(scope="module")
def machine():
    with fresh_node() as node:
        yield node


@pytest.fixture(scope="module")
def cluster(machine):
    cluster = Cluster(machine)
    selector = {"matchLabels": {"release": "observability"}}
    cluster.apply(
        {
            "apiVersion": "monitoring.coreos.com/v1",
            "kind": "Prometheus",
            "metadata": {"name": "main"},
            "spec": {"podMonitorSelector": selector, "ruleSelector": selector},
        }
    )
    cluster.helm("install", "otel-train", rules.CHART)
    # The API server then warns of any pod that is not locked down, and a warning fails.
    cluster.kubectl("label", "namespace/default", "pod-security.kubernetes.io/warn=restricted")
    yield cluster
    cluster.stop()


def test_the_chart_installs_with_the_labels_that_the_clusters_prometheus_selects(cluster):
    for kind in ("podmonitors", "prometheusrules"):
        assert len(cluster.items(kind, "-l", "release=observability")) == 1
    maps = cluster.items("configmaps", "-l", "grafana_dashboard=1")
    boards = {name: json.loads(text) for item in maps for name, text in item["data"].items()}
    assert boards == {f"otel-train-{name}.json": board for name, board in BOARDS.items()}


def test_the_job_and_the_network_policy_are_valid(cluster):
    for document in documents("job.yaml") + documents("networkpolicy.yaml"):
        assert "dry run" in cluster.apply(document, "--dry-run=server")


@pytest.mark.crds
@pytest.mark.skipif(not os.environ.get("K8S_CRDS"), reason="K8S_CRDS names no folder of schemas")
def test_the_custom_resources_fit_their_operators_schemas(cluster):
    runtime, train_job = documents("trainjob.yaml")
    monitor, rule = (cluster.items(kind)[0] for kind in ("podmonitors", "prometheusrules"))
    checked = [*documents("jobset.yaml"), job_set_of(runtime), train_job]
    checked += [{**item, "metadata": {"name": "copy"}} for item in (monitor, rule)]
    if "trainingruntimes" in cluster.kubectl("get", "crd"):
        checked.append(runtime)
    for document in checked:
        assert "dry run" in cluster.apply(document, "--dry-run=server")
        misspelt = {**document, "spec": {**document["spec"], "misspelt": 1}}
        assert "misspelt" in cluster.apply(misspelt, "--dry-run=server", code=1)


def test_the_pods_of_the_job_set_and_the_train_job_are_valid_and_locked_down(cluster):
    for job_set in (documents("jobset.yaml")[0], job_set_of(documents("trainjob.yaml")[0])):
        pod = job_set["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
        document = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **pod}
        assert "dry run" in cluster.apply(document, "--dry-run=server")


def pod_specs():
    job_sets = (documents("jobset.yaml")[0], job_set_of(documents("trainjob.yaml")[0]))
    jobs = [
        documents("job.yaml")[1],
        *(s["spec"]["replicatedJobs"][0]["template"] for s in job_sets),
    ]
    return [job["spec"]["template"]["spec"] for job in jobs]


def test_the_other_examples_have_what_the_job_is_tested_with():
    def ours(spec):
        variables = {e["name"]: e.get("value") for e in spec["containers"][0]["env"]}
        names = [name for name in variables if name.startswith("OTEL_") and "RESTARTS" not in name]
        return spec["initContainers"], spec["shareProcessNamespace"], [variables[n] for n in names]

    job, *others = pod_specs()
    assert [ours(other) for other in others] == [ours(job)] * 2
    assert job["shareProcessNamespace"]
    wildcard = {"name": "OTEL_EXPORTER_PROMETHEUS_HOST", "value": "0.0.0.0"}
    assert wildcard in job["initContainers"][0]["env"]


def test_the_sidecar_leaves_a_guaranteed_pod_guaranteed(cluster):
    for spec in pod_specs():
        spec["containers"][0]["resources"] = {"limits": {"cpu": 4, "memory": "8Gi"}}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}
        admitted = json.loads(cluster.apply(pod, "--dry-run=server", "-o", "json"))
        assert admitted["status"]["qosClass"] == "Guaranteed"


@pytest.fixture(scope="module")
def prometheus(cluster, machine):
    # Debian's Prometheus is built without Kubernetes discovery; conda-forge's has it.
    beside = Path(program("kube-apiserver")).with_name("prometheus")
    binary = str(beside) if shutil.which(beside) else "prometheus"
    (endpoint,) = cluster.items("podmonitors")[0]["spec"]["podMetricsEndpoints"]
    # What the operator makes of the PodMonitor.
    discovery = {"role": "pod", "kubeconfig_file": str(cluster.config)}
    port = ["__meta_kubernetes_pod_container_port_name"]
    job = {
        "job_name": "default/otel-train",
        "metrics_path": endpoint["path"],
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": [
            {"action": "keep", "source_labels": port, "regex": endpoint["port"]},
            {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
            {"source_labels": ["__meta_kubernetes_pod_name"], "target_label": "pod"},
            *(
                {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in rule.items()}
                for rule in endpoint["relabelings"]
            ),
        ],
    }
    groups = cluster.items("prometheusrules")[0]["spec"]["groups"]
    installed = yaml.safe_dump({"groups": [{**group, "interval": "1s"} for group in groups]})
    return Prometheus(machine, job, installed, binary=binary)


def start_job(cluster, namespace, subnet, script=None, *arguments, **variables):
    """Gives the pods of job.yaml, in order, and their training containers."""
    for document in documents("job.yaml"):
        cluster.apply(document, "--namespace", namespace)
    pods = eventually(lambda: len(found := cluster.items("pods", "-n", namespace)) == 2 and found)
    # There is no cluster DNS.
    variables |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": free_port()}
    containers = []
    for number, pod in enumerate(pods):
        cluster.schedule(pod, f"{namespace}-{number}")
        command = pod["spec"]["containers"][0]["command"]
        command[1] = script or command[1]
        address = f"127.{1 + os.getpid() % 250}.{subnet}.{2 + number}"
        containers += cluster.run_pod(pod, address, *arguments, **variables)
    return pods, containers


def test_prometheus_discovers_the_jobs_ranks_and_sees_them_finish(cluster, prometheus):
    pods, containers = start_job(cluster, "default", 0, None, "--steps=5")
    for container in containers:
        container.finish()

    steps = 'train_steps_total{namespace="default", run_id="demo"}'
    eventually(lambda: prometheus(steps) == dict.fromkeys("0123", 5), 30)
    placed = {(row["pod"], row["node"], row["endpoint"]) for row, _ in prometheus.query(steps)}
    assert placed == {
        (p["metadata"]["name"], f"default-{n}", "otel-train") for n, p in enumerate(pods)
    }
    eventually(lambda: prometheus('run:train_ranks:count{state="finished"}') == {None: 4}, 30)
    eventually(lambda: prometheus('run:train_status:code{run_id="demo"}') == {None: 0}, 30)
    assert prometheus.alerts_ever_fired() == set()


def test_the_guide_leads_to_the_cause_of_a_hang_and_the_job_restarts(cluster, machine, prometheus):
    *_, by_prometheus, in_a_pod, by_logs, by_status = commands("docs/guides/kubernetes.md")
    cluster.kubectl("create", "namespace", "hung")
    options = {"PET_NPROC_PER_NODE": 1, "OTEL_TRAIN_ABORT_AFTER": 20}
    pods, containers = start_job(cluster, "hung", 1, machine.write(HANGS), **options)
    own = {"http://localhost:9090": prometheus.url, "default": "hung"}

    def names_the_cause(*words):
        text = " ".join(output_of(*(own.get(word, word) for word in words)).split())
        return re.search(r"Rank 1 on \S+ (has been|was) in `tokenize`", text)

    # What the Service's name would resolve to.
    *asking, service = in_a_pod[in_a_pod.index("--") + 2 :]
    assert service == documents("job.yaml")[0]["metadata"]["name"]
    eventually(lambda: len(prometheus('train_incident_info{namespace="hung"}')) == 2)
    assert names_the_cause(*asking, *(pod["status"]["podIP"] for pod in pods))

    for container in containers:
        container.finish(1)
    # The later one may fail on losing its peer just before it would have left.
    left = ["exits with status 75" in container.err for container in containers]
    assert any(left) and (left[0] or "by peer" in containers[0].err)
    for pod in pods:  # as the kubelet would
        [sidecar] = cluster.sidecars[pod["metadata"]["name"]].values()
        sidecar.terminate()
        sidecar.finish()
        cluster.set_status(
            pod,
            phase="Failed",
            containerStatuses=[ended("train", reason="Error")],
            initContainerStatuses=[ended("otel-train", message="Its verdict.")],
        )
    assert names_the_cause(*by_prometheus[1:])
    pipe = by_logs.index("|")
    (logs := machine.directory / "logs").write_text(cluster.kubectl("-nhung", *by_logs[1:pipe]))
    assert by_logs[pipe + 1 :] == ["otel-train", "why", "-"] and names_the_cause("why", logs)
    assert len(re.findall(r"Error +Its verdict", cluster.kubectl("-nhung", *by_status[1:]))) == 2

    waiting = "pods", "-nhung", "--field-selector=status.phase=Pending"
    new = eventually(lambda: len(found := cluster.items(*waiting)) == 2 and found)
    assert [pod["spec"]["hostname"] for pod in new] == ["demo-0", "demo-1"]


def ended(container, **why):
    state = {"terminated": {"exitCode": 1, **why}}
    return {"name": container, "state": state, "ready": False, "restartCount": 0, "image": ""}
