"""A real Prometheus, set up from the chart's PodMonitors as the Prometheus Operator would."""

import os
import re
import subprocess
from contextlib import contextmanager

import requests
import yaml

from tests.support.cluster import CHART, chart_objects, eventually

META = "__meta_kubernetes_"


def job_for(monitor):
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    labels = monitor["spec"]["selector"]["matchLabels"]
    wanted = {"pod_label_" + re.sub(r"\W", "_", key): value for key, value in labels.items()}
    wanted["pod_container_port_name"] = endpoint["port"]
    relabelings = [{"action": "keep", "source_labels": [META + key], "regex": value} for key, value in wanted.items()]
    relabelings += [
        {"source_labels": [META + "namespace"], "target_label": "namespace"},
        {"source_labels": [META + "pod_name"], "target_label": "pod"},
        *(
            {"source_labels": each["sourceLabels"], "target_label": each["targetLabel"]}
            for each in endpoint.get("relabelings", [])
        ),
    ]
    return {
        "job_name": monitor["metadata"]["name"],
        "scrape_interval": endpoint["interval"],
        "honor_labels": endpoint.get("honorLabels", False),
        "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": os.environ["KUBECONFIG"]}],
        "relabel_configs": relabelings,
    }


def ask(query):
    try:
        answer = requests.get("http://127.0.0.1:9099/api/v1/query", {"query": query}, timeout=30)
    except requests.ConnectionError:
        return []
    assert answer.status_code in (200, 503), answer.text
    return answer.json()["data"]["result"] if answer.ok else []


@contextmanager
def prometheus(folder):
    objects = chart_objects("podMonitor.install=true", "podMonitor.interval=2s")
    config = {
        "global": {"evaluation_interval": "2s"},
        "rule_files": [str(CHART / "files" / "alerts.yaml")],
        "scrape_configs": [job_for(each) for each in objects if each["kind"] == "PodMonitor"],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    options = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/tsdb", "--log.level=warn"]
    with subprocess.Popen(["prometheus", "--web.listen-address=127.0.0.1:9099", *options]) as process:
        try:
            eventually(lambda: ask("up"), 60)
            yield
        finally:
            process.kill()
