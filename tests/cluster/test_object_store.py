"""Object stores that refuse, stall or lose objects; copies of a tiered directory; and backups in a bucket."""

import json
import re
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, closing

import pytest
from harness import filler, stored

import gates
import services
from brokers import HOST, BrokerError
from clusters import DEADLINE_S, Node, wait_for
from gates import Gate

KEPT = "public/default/kept"


@pytest.fixture
def gate(store):
    with closing(Gate(store.port)) as opened:
        yield opened


@pytest.fixture
def later_gate(store):
    """It sees no request that an earlier process had in flight when it stopped."""
    with closing(Gate(store.port)) as opened:
        yield opened


@pytest.fixture(scope="module")
def bucket(store):
    store.create_bucket("objects")
    return "objects"


@pytest.fixture
def new_node(tmp_path, binary, gate):
    """A single broker that reaches the store through the gate. It is not started."""
    with ExitStack() as stack:

        def make(name, *flags):
            flags = ["--segment-size=1M", "--memory=256M", *flags]
            node = Node(tmp_path / name, binary, flags, gate.port)
            stack.callback(services.discard, node)
            return node

        yield make


class Tiered:
    """A running broker with one topic, of which at least three files are in the store."""

    def __init__(self, new_node, store, bucket, prefix):
        self.store, self.bucket, self.prefix = store, bucket, prefix
        self.flags = [f"--object-store=s3://{bucket}/{prefix}", "--tier-after=1s"]
        self.node, self.lines = new_node("original", *self.flags), []
        services.start(self.node)
        for _ in range(14):
            self.lines += filler(512 << 10)
            self.node.run("produce", KEPT, lines=self.lines[-512:])
        wait_for("files to move", lambda: len(stubs(self.node)) >= 3 and not tombstones(self.node))

    def objects(self):
        return {key for key in self.store.objects(self.bucket) if key.startswith(self.prefix)}


@pytest.fixture
def tiered(new_node, store, bucket, tmp_path):
    return Tiered(new_node, store, bucket, tmp_path.name[-20:])


def stubs(node):
    return sorted(node.data.rglob("*.remote"))


def tombstones(node):
    return list(node.data.rglob("*.gone"))


def command(node, *words, port=None):
    """Returns the exit status and all output of a command that is told where the store is."""
    variables = dict(one.split("=") for one in services.store_variables(port or node.store_port))
    done = subprocess.run(
        [node.binary, *map(str, words)],
        env=variables | node.variables(),
        cwd=node.directory,
        capture_output=True,
        text=True,
        timeout=DEADLINE_S,
        check=False,
    )
    return done.returncode, done.stdout + done.stderr


def offline(node, *words, port=None):
    return command(node, *words, f"--data-dir={node.data}", port=port)


def delete_topic(node):
    node.run("topics", "delete", KEPT)
    wait_for("the stubs to be given up", lambda: not stubs(node))


@pytest.mark.parametrize("how", ["cp -a", "mv", "restore", "cp -a of format 1"])
def test_a_copied_directory_changes_no_object_until_it_adopts_them(
    tiered, new_node, later_gate, how
):
    original, copy = tiered.node, new_node("copy", *tiered.flags)
    original.stop(signal.SIGTERM)
    if how.endswith("format 1"):
        (original.data / "tier-owner").unlink()
        for stub in stubs(original):
            fields = json.loads(stub.read_text())
            del fields["upload"]
            stub.with_suffix(".new").write_text(json.dumps(fields))
            # Format 1 renamed each stub some time after writing it.
            time.sleep(0.02)
            stub.with_suffix(".new").rename(stub)
    if how == "restore":
        assert offline(copy, "restore", original.data)[0] == 0
    else:
        subprocess.run([*how.split()[:2], original.data, copy.data], check=True)
    objects, copy.store_port = tiered.objects(), later_gate.port
    if not how.endswith("format 1"):
        # As if the original had stopped just before an upload.
        fields = json.loads(stubs(copy)[0].read_text()) | {"id": "never-uploaded"}
        stubs(copy)[0].with_name("never-uploaded.gone").write_text(json.dumps(fields))

    services.start(copy)
    assert "geminga adopt" in copy.log.read_text() and copy.metric("tier_unadopted") == 1
    assert stored(copy, KEPT) == tiered.lines
    delete_topic(copy)
    copy.restart()
    assert copy.metric("object_store_pending_deletes") == 0
    copy.stop(signal.SIGTERM)
    assert {method for method, _ in later_gate.requests} == {"GET"} and tiered.objects() >= objects

    if how != "mv":
        services.start(original)
        assert original.metric("tier_unadopted") == 0 and stored(original, KEPT) == tiered.lines
        original.stop(signal.SIGTERM)
    assert offline(copy, "adopt")[0] == 0
    services.start(copy)
    assert copy.metric("tier_unadopted") == 0
    wait_for("the deletes", lambda: not tombstones(copy) and not tiered.objects() & objects)


def test_the_original_deletes_nothing_that_a_copy_has_adopted(tiered, new_node):
    original, copy = tiered.node, new_node("copy", *tiered.flags)
    original.stop(signal.SIGTERM)
    shutil.copytree(original.data, copy.data)
    assert offline(copy, "adopt")[0] == 0
    services.start(original)
    delete_topic(original)
    wait_for("its tombstones to go", lambda: not tombstones(original))
    assert "has adopted its objects" in original.log.read_text()

    services.start(copy)
    assert stored(copy, KEPT) == tiered.lines
    delete_topic(copy)
    wait_for("the deletes", lambda: not tiered.objects())


def test_refused_deletes_are_logged_counted_and_tried_again(tiered, gate):
    node = tiered.node
    assert node.metric("tier_bytes") > 0 and node.metric("tier_uploaded_bytes_total") > 0
    gate.rule = lambda method, path, _: gates.DENIED if gates.is_delete(method, path) else None
    delete_topic(node)
    wait_for("the warning", lambda: "cannot delete dead objects" in node.log.read_text())
    assert node.metric('object_store_failures_total{operation="delete"}') > 0
    assert node.metric("object_store_pending_deletes") > 0 and tiered.objects()
    gate.restore()
    wait_for("the deletes", lambda: not tiered.objects() and node.metric("tier_bytes") == 0)


def test_a_missing_bucket_is_named_at_the_start_and_is_not_created(new_node, backing):
    etcd, store = backing
    alone = new_node("alone", "--object-store=s3://absent/a")
    services.start(alone)
    wait_for("the error", lambda: "s3://absent/a does not exist" in alone.log.read_text())
    assert alone.metric("object_store_unavailable") == 1
    member = new_node("member", "--object-store=s3://absent/b", f"--etcd={HOST}:{etcd.port}")
    with pytest.raises(BrokerError, match="s3://absent/b does not exist"):
        services.start(member)
    status, said = command(alone, "backup", "s3://absent/c")
    assert status == 1 and "does not exist" in said
    assert b"absent" not in store.call("GET", "/")

    store.create_bucket("absent")
    wait_for("the bucket to be found", lambda: alone.metric("object_store_unavailable") == 0)


def test_readers_wait_for_a_missing_bucket_and_it_is_no_damage(tiered, gate):
    node, gate.rule = tiered.node, lambda *_: gates.NO_BUCKET
    words = ["consume", KEPT, "--from=earliest", f"--count={len(tiered.lines)}"]
    with node.spawn(*words, stdout=subprocess.PIPE) as reader:
        wait_for("a failed read", lambda: node.metric("object_store_unavailable") == 1)
        gate.restore()
        assert reader.communicate(timeout=DEADLINE_S)[0].splitlines() == tiered.lines
    assert node.metric('checksum_failures_total{source="disk"}') == 0


def test_nothing_is_uploaded_to_a_store_that_lacks_the_earlier_files(tiered, later_gate):
    node, gate = tiered.node, later_gate
    node.stop(signal.SIGTERM)
    gate.rule = lambda *_: gates.NO_KEY
    node.store_port = gate.port
    services.start(node)
    wait_for("the error", lambda: "lacks the files that have moved" in node.log.read_text())
    for _ in range(8):
        node.run("produce", KEPT, lines=filler(512 << 10))
    wait_for("a refused upload", lambda: node.metric("tier_upload_failures_total"))
    assert all(method != "PUT" for method, _ in gate.requests)
    gate.restore()
    wait_for("an upload", lambda: node.metric("tier_uploaded_bytes_total"))


def test_a_lagging_mirror_costs_no_message_and_leaks_no_object(tiered, later_gate):
    node, right_port = tiered.node, tiered.node.store_port
    node.stop(signal.SIGTERM)
    lacking = json.loads(stubs(node)[1].read_text())["id"]
    later_gate.rule = lambda _, path, __: gates.NO_KEY if lacking in path else None
    status, said = offline(node, "repair", "--yes", port=later_gate.port)
    assert status == 1 and f"was uploaded to http://{HOST}:{right_port}" in said, said

    node.store_port = later_gate.port
    services.start(node)
    delete_topic(node)
    wait_for("the other deletes", lambda: all(lacking in key for key in tiered.objects()))
    assert tiered.objects()
    node.stop(signal.SIGTERM)
    node.store_port = right_port
    services.start(node)
    wait_for("the last delete", lambda: not any(lacking in key for key in tiered.objects()))


def test_a_lost_manifest_costs_a_tiered_directory_nothing(tiered):
    node = tiered.node
    node.stop(signal.SIGTERM)
    (node.data / "shards/0/manifest").unlink()
    status, said = offline(node, "repair", "--yes")
    assert status == 0 and "gives up nothing" in said, said
    services.start(node)
    assert stored(node, KEPT) == tiered.lines


def test_repair_gives_up_a_lost_object_and_nothing_at_a_wrong_endpoint(tiered, store, gate):
    node = tiered.node
    node.stop(signal.SIGTERM)
    files = {path: path.read_bytes() for path in node.data.rglob("*") if path.is_file()}
    for answer in (gates.NO_KEY, gates.NO_BUCKET, gates.DENIED, (404, b"404 page not found")):
        gate.rule = lambda *_, answer=answer: answer
        status, said = offline(node, "repair", "--yes")
        assert status == 1 and "gives up" not in said, said
    assert files == {path: path.read_bytes() for path in node.data.rglob("*") if path.is_file()}
    gate.restore()

    lost, shortened = [
        f"/{tiered.bucket}/{tiered.prefix}/tier/{json.loads(stub.read_text())['id']}/0"
        for stub in stubs(node)[:2]
    ]
    store.call("DELETE", lost)
    store.call("PUT", shortened, store.call("GET", shortened)[:5000])
    status, said = offline(node, "verify")
    assert status == 1 and f"{lost} is missing" in said and f"{shortened} is cut short" in said
    given_up = sum(map(int, re.findall(r"\((\d+) messages\)", said)))
    assert 0 < given_up <= 2048
    assert offline(node, "repair", "--yes")[0] == 0 and offline(node, "verify")[0] == 0
    services.start(node)
    count = len(tiered.lines) - given_up
    left = node.run("consume", KEPT, "--from=earliest", f"--count={count}").splitlines()
    assert left[-1] == tiered.lines[-1] and set(left) < set(tiered.lines)


def test_a_backup_in_a_bucket_is_whole_and_restores_without_the_tier(tiered, new_node, store):
    node, url = tiered.node, f"s3://{tiered.bucket}/backups/monday"
    status, said = command(node, "backup", url)
    assert status == 0 and f"backed up to {url}" in said and not (node.directory / "s3:").exists()
    status, said = command(node, "backup", url)
    assert status == 1 and "is not empty" in said
    delete_topic(node)
    wait_for("the deletes", lambda: not tiered.objects())

    restored = new_node("restored")
    status, said = offline(restored, "restore", f"s3://{tiered.bucket}/backups")
    assert status == 1 and "no backup" in said and not restored.data.exists()
    assert offline(restored, "restore", url)[0] == 0
    services.start(restored)
    assert stored(restored, KEPT) == tiered.lines

    store.call("DELETE", f"/{tiered.bucket}/backups/monday/files/shards/0/manifest/0")
    status, said = offline(new_node("short"), "restore", url)
    assert status == 1 and "is not whole" in said


def test_a_file_of_several_objects_is_backed_up_and_restored(new_node, bucket):
    node, restored, lines = new_node("large"), new_node("restored"), filler(18 << 20)
    node.flags[0] = "--segment-size=32M"
    services.start(node)
    node.run("produce", KEPT, lines=lines)
    assert command(node, "backup", f"s3://{bucket}/large")[0] == 0
    assert offline(restored, "restore", f"s3://{bucket}/large")[0] == 0
    services.start(restored)
    assert stored(restored, KEPT) == lines


def test_a_backup_in_a_bucket_goes_on_builds_on_another_and_gives_up_one_topic(
    new_node, bucket, gate, store
):
    node, restored, lines = new_node("source"), new_node("restored"), filler(6 << 20)
    monday, tuesday = (f"s3://{bucket}/{day}" for day in ("monday", "tuesday"))
    services.start(node)
    node.run("produce", KEPT, lines=lines)

    def copied_share(*words):
        status, said = command(node, "backup", "--json", *words)
        assert status == 0, said
        report = json.loads(said)
        return report["copiedBytes"] / report["bytes"]

    gate.rule = lambda method, path, _: gates.DENIED if "files/catalog" in path else None
    status, said = command(node, "backup", monday)
    assert status == 1 and "again to go on" in said
    gate.restore()
    assert copied_share(monday) < 0.6
    lines += filler(1 << 20)
    node.run("produce", KEPT, lines=lines[-1024:])
    assert copied_share(tuesday, f"--base={monday}") < 0.5

    assert offline(restored, "restore", tuesday)[0] == 0
    services.start(restored)
    assert stored(restored, KEPT) == lines
    status, said = command(node, "restore", tuesday, f"--topic={KEPT}", "--as=again")
    assert status == 0, said
    assert stored(node, "public/default/again") == lines

    first = min(key for key in store.objects(bucket) if re.match(r"monday/.*\.seg", key))
    store.call("DELETE", f"/{bucket}/{first}")
    status, said = offline(new_node("short"), "restore", tuesday)
    assert status == 1 and f"needs its base, {monday}" in said


def test_a_cluster_keeps_its_shard_through_a_stalled_upload_and_refused_deletes(
    new_node, backing, bucket, gate
):
    etcd, store = backing
    flags = [f"--etcd={HOST}:{etcd.port}", f"--object-store=s3://{bucket}/slow", "--shards=1"]
    node, stalled, line = new_node("member", *flags, "--cluster-name=slow"), [], "x" * (3 << 20)

    def rule(method, path, size_bytes):
        if size_bytes > 2 << 20 and not stalled:
            stalled.append(path)
            return gate.stall()
        return gates.DENIED if gates.is_delete(method, path) else None

    gate.rule = rule
    services.start(node)
    node.run("produce", KEPT, lines=[line])
    assert stalled and stored(node, KEPT) == [line] and "giving up" not in node.log.read_text()

    def is_in_store():
        return stalled[0].removeprefix(f"/{bucket}/") in store.objects(bucket)

    node.run("topics", "delete", KEPT)
    for _ in range(8):
        node.run("produce", "next", lines=filler(512 << 10))
    wait_for("the warning", lambda: "cannot delete dead objects" in node.log.read_text())
    assert is_in_store()
    gate.restore()
    wait_for("the deletes", lambda: not is_in_store())
