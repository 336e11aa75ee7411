"""`geminga cluster recover`, which reopens a cluster from its bucket after etcd is lost."""

import json
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from harness import SHARDS, numbered, stats, stored
from test_etcd import PASSWORD, encoded, head_of, keys_of, require_login
from test_fixtures import RELEASED_FORMATS, check_contents, check_work_goes_on, restore_keys, unpack

import load as loads
import services
from brokers import HOST, BrokerError
from clusters import DEADLINE_S, Cluster, CommandError, wait_for
from services import Etcd, HttpError

TOPIC = "public/default/t"


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.fixture
def new_etcd(tmp_path, stack):
    def start(name):
        etcd = Etcd(tmp_path / name)
        stack.callback(services.discard, etcd)
        services.start(etcd)
        return etcd

    return start


@pytest.fixture
def new_cluster(tmp_path, binary, store, stack, new_etcd):
    """Starts a cluster on an etcd that no other test uses."""

    def start(name, brokers, *flags, **options):
        flags = ["--memory=256M", "--segment-size=1M", *flags]
        cluster = Cluster(tmp_path, binary, new_etcd("etcd"), store, name, flags, **options)
        stack.enter_context(cluster)
        if brokers:
            cluster.grow(brokers)
        return cluster

    return start


def wipe(etcd):
    """Replaces an etcd with an empty one at the same address."""
    services.discard(etcd)
    services.start(etcd)


def lose_etcd_and_brokers(cluster):
    for node in cluster.nodes:
        node.kill_and_wipe()
    wipe(cluster.etcd)


def move(cluster, etcd):
    """From their next start, the brokers use this etcd."""
    cluster.etcd = etcd
    for node in cluster.nodes:
        node.flags[0] = f"--etcd={HOST}:{etcd.port}"


def recovery_command(cluster, *flags, etcd=None, name=None, prefix="geminga"):
    return [
        *services.isolated(None, *services.store_variables(cluster.store.port)),
        *(cluster.binary, "cluster", "recover", f"--etcd={HOST}:{(etcd or cluster.etcd).port}"),
        f"--object-store=s3://{cluster.name}/{prefix}",
        *(f"--cluster-name={name or cluster.name}", *flags),
    ]


def recover(cluster, *flags, **options):
    words = recovery_command(cluster, *flags, **options)
    ended = subprocess.run(words, capture_output=True, text=True, timeout=DEADLINE_S, check=False)
    if ended.returncode != 0:
        raise CommandError(f"the recovery gave {ended.returncode}: {ended.stderr}")
    return ended.stdout


def marker(cluster):
    return cluster.store.call("GET", f"/{cluster.name}/geminga/cluster")


def objects(cluster, directory):
    """The paths of the objects in one of the cluster's directories, oldest first."""
    keys = cluster.store.objects(cluster.name)
    return sorted(f"/{cluster.name}/{key}" for key in keys if f"/{directory}/" in key)


def is_empty(etcd):
    every = {"key": encoded("/geminga/"), "range_end": encoded("/geminga0")}
    return "kvs" not in etcd.call("kv/range", every)


def await_exit(node):
    def has_exited():
        try:
            return node.check_alive()
        except BrokerError:
            return True

    wait_for(f"{node} to exit", has_exited)
    assert node.stop(signal.SIGKILL) == 1


def test_the_history_of_a_load_survives_losing_etcd_twice(new_cluster):
    cluster = new_cluster("under-load", 2, f"--shards={SHARDS}")
    first, second = cluster.nodes
    with loads.running(cluster.nodes) as load:
        load.await_acks()
        # A deposed owner wakes up, and uploads what it can no longer commit.
        second.send_signal(signal.SIGSTOP)
        cluster.settle(without=second)
        load.intrude(first)
        second.send_signal(signal.SIGCONT)
        for _ in range(2):
            load.await_acks()
            cluster.etcd.stop(signal.SIGKILL)
            load.await_sends(2)
            lose_etcd_and_brokers(cluster)
            recover(cluster)
            cluster.start()
            load.audit(second)


def test_the_catalog_and_acks_are_recovered_and_reported(new_cluster):
    cluster = new_cluster("reported", 2, "--shards=2")
    first, second = cluster.nodes
    first.run("namespaces", "create", "public/apart", "--pool=apart")
    second.run("produce", "public/apart/t", lines=["pooled"])
    first.run("produce", TOPIC, lines=(lines := numbered("line", 10)))
    consume = ["consume", TOPIC, "--subscription=s", "--from=earliest"]
    second.run(*consume, "--count=4")
    # These changes are enough for several new bases, which replace the older objects.
    roles = [f"{number:0200}" for number in range(300)]
    for turn in range(20):
        cluster.nodes[turn % 2].admin("tenants/public", "POST", {"adminRoles": [*roles, str(turn)]})
    wait_for("a trimmed copy", lambda: objects(cluster, "catalog"), lambda now: len(now) < 15)

    # Both brokers compete for each revision, and only the winners may be recovered.
    def create(number):
        cluster.nodes[number % 2].admin(f"persistent/public/default/made-{number}", "PUT")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(create, range(20)))
    second.run("topics", "delete", "made-0")
    setup = second.run("export")
    cluster.settle()
    lose_etcd_and_brokers(cluster)
    with pytest.raises(BrokerError, match="geminga cluster recover"):
        services.start(first)
    first.stop(signal.SIGKILL)
    first.starts -= 1

    before = cluster.store.objects(cluster.name), marker(cluster)
    text = recover(cluster, "--dry-run")
    assert "would recover cluster reported" in text and "21 topics" in text
    assert is_empty(cluster.etcd)
    assert (cluster.store.objects(cluster.name), marker(cluster)) == before
    found = json.loads(recover(cluster, "--json"))
    assert (found["recovered"], found["catalog"]["topics"], len(found["shards"])) == (True, 21, 4)
    for one in found["shards"]:
        held = objects(cluster, f"shards/{one['shard']}")
        assert (one["objects"], one["missingObjects"]) == (len(held), [])
        assert held[-1 - one["skippedObjects"]].endswith(one["lastObject"])

    cluster.start()
    assert first.run("export") == setup and stored(first, "public/apart/t") == ["pooled"]
    assert stats(second, TOPIC)["subscriptions"]["s"]["msgBacklog"] == 6
    assert second.run(*consume, "--count=6").splitlines() == lines[4:]


def test_a_change_is_used_only_once_the_bucket_has_it(new_cluster):
    cluster = new_cluster("uncopied", 2, "--shards=2", has_links=True)
    writer, other = cluster.nodes
    cluster.store_links[writer].cut()
    with pytest.raises(HttpError, match="may or may not"):
        writer.admin("persistent/public/default/t", "PUT")
    # The other broker has copied the change that etcd committed.
    assert other.run("topics", "list").endswith("t\n")
    lose_etcd_and_brokers(cluster)
    assert json.loads(recover(cluster, "--dry-run", "--json"))["catalog"]["topics"] == 1


def test_brokers_of_an_etcd_that_still_runs_are_fenced_and_lose_nothing(new_cluster, new_etcd):
    cluster, acked = new_cluster("fenced", 1, "--shards=1"), []
    (node,), etcd = cluster.nodes, new_etcd("new")
    node.run("topics", "create", TOPIC)
    with ThreadPoolExecutor() as pool:
        recovery, deadline = pool.submit(recover, cluster, etcd=etcd), time.monotonic() + DEADLINE_S
        with suppress(CommandError):
            while time.monotonic() < deadline:
                node.run("produce", TOPIC, "--timeout=2s", lines=[line := str(len(acked))])
                acked.append(line)
        assert "recovered cluster fenced" in recovery.result()
    await_exit(node)
    assert acked and "was recovered or replaced" in node.log.read_text()

    with pytest.raises(BrokerError, match="keys are out of date"):
        services.start(node)
    node.stop(signal.SIGKILL)
    node.starts -= 1
    move(cluster, etcd)
    cluster.start()
    assert stored(node, TOPIC) in (acked, [*acked, str(len(acked))])


def test_a_broker_that_outlives_its_etcd_does_not_join_the_recovered_cluster(new_cluster):
    cluster = new_cluster("outlived", 1, "--shards=1")
    (node,) = cluster.nodes
    node.run("produce", TOPIC, lines=["before"])
    node.send_signal(signal.SIGSTOP)
    wipe(cluster.etcd)
    recover(cluster)
    node.send_signal(signal.SIGCONT)
    await_exit(node)
    cluster.start()
    assert stored(node, TOPIC) == ["before"]


def test_an_owner_that_committed_nothing_is_outranked_in_a_mirror(new_cluster, new_etcd):
    cluster = new_cluster("standalone", 1, "--shards=1")
    (node,), source = cluster.nodes, cluster.etcd
    node.run("produce", TOPIC, lines=["first"])
    node.stop(signal.SIGTERM)
    head = {"key": encoded("/geminga/standalone/heads/0")}
    head["value"] = source.call("kv/range", head)["kvs"][0]["value"]
    kept = {path: cluster.store.call("GET", path) for path in objects(cluster, "shards/0")}
    for _ in range(100):
        source.call("kv/put", {"key": encoded("/filler")})

    # Undoing the next owner's commits and deletions leaves its uploads, with a much higher epoch.
    cluster.start()
    node.stop(signal.SIGTERM)
    abandoned = head_of(source)["epoch"]
    source.call("kv/put", head)
    for path, body in kept.items():
        cluster.store.call("PUT", path, body)
    mirror = new_etcd("mirror")
    for one in keys_of(source):
        mirror.call("kv/put", {"key": one["key"], "value": one.get("value", "")})
    move(cluster, mirror)
    cluster.start()
    node.run("produce", TOPIC, lines=["second"])
    assert head_of(mirror)["epoch"] > abandoned

    # The recovery logs in as a broker does.
    lose_etcd_and_brokers(cluster)
    require_login(mirror)
    (password := node.directory / "password").write_text(PASSWORD)
    login = ["--etcd-user=broker", f"--etcd-password-file={password}"]
    recover(cluster, *login)
    node.flags += login
    cluster.start()
    assert stored(node, TOPIC) == ["first", "second"]


def test_a_refused_recovery_changes_nothing_and_an_interrupted_one_is_repeated(new_cluster):
    cluster = new_cluster("refused", 1, "--shards=1")
    (node,), store, before = cluster.nodes, cluster.store, marker(cluster)
    for line in (lines := numbered("line", 3)):
        node.run("produce", TOPIC, lines=[line])
    node.run("topics", "create", "another")
    with pytest.raises(CommandError, match="already has cluster refused"):
        recover(cluster)
    lose_etcd_and_brokers(cluster)
    with pytest.raises(CommandError, match="give --cluster-name refused"):
        recover(cluster, name="standalone")
    with pytest.raises(CommandError, match="holds no cluster"):
        recover(cluster, prefix="elsewhere")
    for path in (objects(cluster, "catalog")[-2], objects(cluster, "shards/0")[-3]):
        body, name = store.call("GET", path), path.split("/")[-1]
        store.call("PUT", path, body[:-20] + b"?" + body[-19:])
        with pytest.raises(CommandError, match=f"{name} is damaged"):
            recover(cluster)
        store.call("DELETE", path)
        with pytest.raises(CommandError, match=f"{name} is missing"):
            recover(cluster)
        store.call("PUT", path, body)
    assert is_empty(cluster.etcd) and marker(cluster) == before

    with subprocess.Popen(recovery_command(cluster)) as interrupted:
        wait_for("the new marker", lambda: marker(cluster) != before)
        interrupted.kill()
    recover(cluster)
    with pytest.raises(CommandError, match="already has cluster refused"):
        recover(cluster)
    cluster.start()
    assert stored(node, TOPIC) == lines


def test_a_shard_whose_objects_are_given_up_starts_empty(new_cluster):
    cluster = new_cluster("given-up", 1, "--shards=1")
    (node,) = cluster.nodes
    node.run("produce", TOPIC, lines=["lost"])
    lose_etcd_and_brokers(cluster)
    for path in objects(cluster, "shards/0"):
        cluster.store.call("DELETE", path)
    assert json.loads(recover(cluster, "--json"))["shards"][0]["lastObject"] is None
    cluster.start()
    node.run("produce", TOPIC, lines=["new"])
    assert stored(node, TOPIC) == ["new"]


@pytest.mark.parametrize("version", RELEASED_FORMATS)
def test_a_cluster_of_each_format_is_recoverable_once_it_has_been_opened(
    new_cluster, store, stack, tmp_path, version
):
    name = f"format-{version}-cluster"

    def delete_bucket():
        """Another test opens the same fixture, in a bucket of the same name."""
        with suppress(HttpError):
            for key in store.objects(name):
                store.call("DELETE", f"/{name}/{key}")
            store.call("DELETE", f"/{name}")

    delete_bucket()
    stack.callback(delete_bucket)
    cluster = new_cluster(name, 0)
    unpack(name, tmp_path, cluster.store)
    with pytest.raises(CommandError, match="no copy of the cluster's catalog"):
        recover(cluster)
    restore_keys(cluster.etcd, tmp_path / "etcd.json")
    cluster.grow(1)
    lose_etcd_and_brokers(cluster)
    recover(cluster)
    cluster.start()
    check_contents(cluster.nodes[0])
    check_work_goes_on(cluster.nodes[0])
