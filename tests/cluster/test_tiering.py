"""A single broker that keeps its old packs in the object store."""

from harness import eventually, filler, stored

from clusters import wait_for

BUCKET, KEPT = "tier", "public/default/kept"


def test_old_packs_move_to_the_store_are_read_back_and_go_with_their_topic(
    new_broker, store, tmp_path
):
    store.create_bucket(BUCKET)
    flags = [f"--object-store=s3://{BUCKET}/old", "--tier-after=1s"]
    node, lines = new_broker("tiered", *flags, store_port=store.port), []

    def files(pattern):
        return sorted(node.data.rglob(pattern))

    # Each segment is left mostly dead, so that the rest of it goes to a pack.
    for _ in range(8):
        lines += filler(100 << 10)
        node.run("produce", KEPT, lines=lines[-100:])
        node.run("produce", "dropped", lines=filler(900 << 10))
    node.run("topics", "delete", "dropped")
    wait_for("a pack to move", lambda: files("*.pack.remote"))
    eventually("the packs on the disk", lambda: files("*.pack"), [])
    assert all(stub.stat().st_size <= 4096 for stub in files("*.pack.remote"))
    objects = store.objects(BUCKET)
    assert objects and all(key.startswith("old/") for key in objects)
    assert stored(node, KEPT) == lines

    node.restart()
    before = store.requests(BUCKET, "GET")
    assert stored(node, KEPT) == lines
    assert store.requests(BUCKET, "GET") > before

    # The backup is checked by a command that is not told where the store is.
    node.run("backup", str(tmp_path / "backup"))
    assert any(tmp_path.rglob("*.pack")) and not any(tmp_path.rglob("*.remote"))

    node.run("topics", "delete", KEPT)
    eventually("what is left", lambda: (store.objects(BUCKET), files("*.remote")), ({}, []))
