"""What the chart renders, and what it refuses."""

import tomllib

import chart
import kubernetes_validate
import pytest
import yaml
from chart import documented, of_kind, render

import pages

SINGLE, OPEN = {"brokers": 1}, {"auth": {"enabled": False}}
TLS, OUTSIDE = documented("TLS"), documented("Outside access")
NODE_PORTS = documented("With node ports")
PASSED_ON = {
    "image": {"tag": "1.0", "pullSecrets": ["registry"]},
    "brokers": 7,
    "replicas": 5,
    "secret": "123",
    "tls": {"secret": "public", "hasCA": False, "keepPlaintext": True},
    "external": {"sourceRanges": ["192.0.2.0/24"], "annotations": {"internal": "true"}},
    "serviceMonitor": {"labels": {"release": "prometheus"}},
    "allowSharedNodes": True,
    "seccompProfile": {"type": "Localhost", "localhostProfile": "io-uring.json"},
    "serviceAccountName": "s3",
    "priorityClassName": "high",
    "nodeSelector": {"disk": "nvme"},
    "tolerations": [{"key": "brokers", "operator": "Exists"}],
    "podAnnotations": {"owner": "platform"},
    "podLabels": {"team": "1"},
    "extraEnv": [{"name": "AWS_REGION", "value": "eu-west-1"}],
    "extraVolumes": [{"name": "keytab", "secret": {"secretName": "keytab"}}],
    "extraVolumeMounts": [{"name": "keytab", "mountPath": "/etc/keytab"}],
}
SETUPS = {
    "defaults": [],
    "an open single broker": [SINGLE, OPEN, {"serviceMonitor": {"enabled": True}}],
    "the whole page": [
        yaml.safe_load(block.text) for block in pages.blocks(chart.PAGE) if block.language == "yaml"
    ],
    "every other value": [OUTSIDE, documented("Monitoring"), PASSED_ON],
}


def pod_of(objects):
    (stateful_set,) = of_kind(objects, "StatefulSet")
    return stateful_set["spec"]["template"]


def flags_of(objects):
    return pod_of(objects)["spec"]["containers"][0]["args"]


@pytest.mark.parametrize("values", SETUPS.values(), ids=SETUPS)
def test_the_objects_are_valid(values):
    assert "0 chart(s) failed" in chart.helm("lint", "--strict", values=[chart.IMAGE, *values])
    objects = render(*values)
    assert {one["metadata"]["namespace"] for one in objects} == {chart.NAMESPACE}
    for one in objects:
        # Kubernetes has no schema for this kind. test_pods.py scrapes as the monitor says.
        if one["kind"] != "ServiceMonitor":
            for version in ("1.28", "1.37"):
                assert kubernetes_validate.validate(one, version, strict=True) == version
    # The schemas do not have these limits.
    pod = pod_of(objects)["spec"]
    (container,) = pod["containers"]
    assert all(len(port["name"]) <= 15 for port in container["ports"])
    volumes = {"data", *(one["name"] for one in pod.get("volumes", []))}
    assert {mount["name"] for mount in container["volumeMounts"]} == volumes


def test_the_chart_has_the_brokers_version():
    version = tomllib.loads((pages.ROOT / "Cargo.toml").read_text())["package"]["version"]
    assert yaml.safe_load((chart.CHART / "Chart.yaml").read_text())["appVersion"] == version
    assert f"geminga:{version} " in pages.block(chart.PAGE, "Kubernetes")


def test_a_cluster_loses_one_broker_at_a_time():
    objects = render()
    pod, (budget,) = pod_of(objects), of_kind(objects, "PodDisruptionBudget")
    assert budget["spec"]["maxUnavailable"] == 1
    apart = pod["spec"]["affinity"]["podAntiAffinity"]
    (rule,) = apart["requiredDuringSchedulingIgnoredDuringExecution"]
    assert rule["topologyKey"] == "kubernetes.io/hostname"
    other_release = pod_of(render(release="other"))
    for selector in (budget["spec"]["selector"], rule["labelSelector"]):
        assert chart.selects(selector["matchLabels"], pod["metadata"]["labels"])
        assert not chart.selects(selector["matchLabels"], other_release["metadata"]["labels"])
    assert of_kind(render(SINGLE), "PodDisruptionBudget") == []


def test_adding_brokers_restarts_none():
    assert pod_of(render(TLS, OUTSIDE)) == pod_of(render(TLS, OUTSIDE, {"brokers": 5}))


def test_the_longest_release_name_gives_valid_names():
    objects = render(TLS, OUTSIDE, {"brokers": 100}, release="r" * 53)
    names = [one["metadata"]["name"] for one in of_kind(objects, "Service")]
    assert len({*names}) == 102
    assert max(map(len, names)) <= 63


def test_settings_become_flags():
    settings = {"max_message_size": 10_485_760, "oidc_audience": ["a", "b"], "bind": "::"}
    expected = {"--max-message-size=10485760", "--oidc-audience=a,b", "--bind=::"}
    assert expected <= {*flags_of(render({"settings": settings}))}


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ([{"image": {"repository": ""}}], "image.repository is not set"),
        ([{"brokers": 2}], "2 brokers cannot hold 3 replicas"),
        ([{"tls": {"enabled": True}}], "'enabled' not allowed"),
        ([{"settings": {"kafka_port": 1}}], "settings.kafka_port cannot be set"),
        ([OPEN, {"auth": {"tokens": True}}], "need auth.enabled"),
        ([{"tls": {"clientCASecret": "ca"}}], "needs TLS"),
        ([{"serviceMonitor": {"enabled": True}}], "Prometheus must log in"),
        ([TLS, {"external": {"enabled": True}}], "external.host is not set"),
        ([OUTSIDE], "without TLS"),
        ([TLS, OUTSIDE, OPEN], "outside access needs auth.enabled"),
        ([TLS, NODE_PORTS, {"brokers": 11}], "only 10 brokers"),
        ([TLS, NODE_PORTS, {"external": {"firstNodePorts": {"kafka": 30092}}}], "multipleOf"),
        ([TLS, NODE_PORTS, {"external": {"sourceRanges": ["192.0.2.0/24"]}}], "no effect"),
    ],
)
def test_unsafe_and_impossible_values_are_refused(values, reason):
    with pytest.raises(chart.RefusedError, match=reason):
        render(*values)
