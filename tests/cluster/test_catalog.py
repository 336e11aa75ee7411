"""The catalog in etcd, and what keeps a broker from joining the wrong cluster."""

import base64
import signal
import subprocess

import pytest
from harness import MIB, SHARDS, eventually, stored

from clusters import DEADLINE_S, Node, wait_for


@pytest.fixture(scope="module")
def cluster(new_cluster):
    with new_cluster("catalogued", 2) as running:
        yield running


def catalog_bytes(cluster):
    first, end = (
        base64.b64encode(f"/geminga/{cluster.name}/catalog{last}".encode()).decode()
        for last in "/0"
    )
    # One at a time, since an answer may have only 4 MiB.
    keys = cluster.etcd.call("kv/range", {"key": first, "range_end": end, "keys_only": True})["kvs"]
    found = (cluster.etcd.call("kv/range", {"key": one["key"]})["kvs"][0] for one in keys)
    return sum(len(base64.b64decode(one["value"])) for one in found)


def test_a_change_may_be_larger_than_etcd_takes_at_once(cluster, tmp_path):
    first, second = cluster.nodes
    roles = ", ".join(f'"{number:0200}"' for number in range(60))
    (path := tmp_path / "setup.toml").write_text(
        "".join(f"[tenants.large-{n}]\nadmin-roles = [{roles}]\n" for n in range(200))
    )
    first.run("apply", str(path))
    assert catalog_bytes(cluster) > 2 * MIB
    assert second.run("export") == first.run("export")


def test_the_log_stays_bounded_and_a_broker_that_has_missed_it_catches_up(cluster):
    first, second = cluster.nodes
    first.run("produce", "again", lines=["old"])
    first.run("produce", "gone", lines=["old"])
    second.send_signal(signal.SIGSTOP)
    cluster.settle(without=second)
    try:
        for name in ("again", "gone"):
            first.run("topics", "delete", name)
        first.run("produce", "again", lines=["new"])
        size_bytes = len(first.run("export"))
        roles = [f"{number:0200}" for number in range(300)]
        for turn in range(5 * max(size_bytes, MIB) // (200 * len(roles))):
            first.admin("tenants/public", "POST", {"adminRoles": [*roles, str(turn)]})
    finally:
        second.send_signal(signal.SIGCONT)
    assert catalog_bytes(cluster) < 3.5 * max(size_bytes, MIB)
    cluster.settle()
    eventually("the setup", lambda: second.run("export") == first.run("export"), True)
    assert stored(second, "public/default/again") == ["new"]


def test_a_pool_gets_shards_of_its_own_on_every_broker(cluster):
    first, second = cluster.nodes
    first.run("namespaces", "create", "public/apart", "--pool=apart")
    second.run("produce", "public/apart/t", lines=["one"])
    assert stored(first, "public/apart/t") == ["one"]
    wait_for(
        "an even share", cluster.settle, lambda shares: [*map(len, shares.values())] == [SHARDS] * 2
    )


@pytest.mark.parametrize(
    ("flag", "says"),
    [
        ("--cluster-name=another", "a cluster that this etcd does not know"),
        ("--object-store=s3://catalogued/another", "does not have the objects of this cluster"),
    ],
)
def test_a_broker_with_other_settings_does_not_start(cluster, tmp_path, flag, says):
    first = cluster.nodes[0]
    flags = [one for one in first.flags if not one.startswith((flag.split("=")[0], "--peer-port"))]
    node = Node(tmp_path / "stranger", first.binary, [*flags, flag], first.store_port)
    ended = subprocess.run(
        node.command(), capture_output=True, text=True, timeout=DEADLINE_S, check=False
    )
    assert ended.returncode != 0
    assert says in ended.stderr
