"""The Rust client's example of transactions, which copies a topic's words in upper case."""

import json
import signal
import subprocess
from pathlib import Path

from harness import SHARDS, numbered

from clusters import DEADLINE_S, wait_for

# `cargo test` builds it.
EXAMPLE = Path(__file__).resolve().parents[2] / "target" / "debug" / "examples" / "exactly_once"


def start_example(node):
    return subprocess.Popen([EXAMPLE, node.variables()["GEMINGA_URL"], "words", "shouts"])


def has_begun(node):
    return json.loads(node.run("transactions", "list", "--json"))["transactions"]


def check_exactly_once(cluster):
    """Kills each broker and one of two copies of the program while they work."""
    first, words = cluster.nodes[0], []
    for topic in ("words", "shouts"):
        first.run("topics", "create", topic, f"--partitions={SHARDS}")
    copies = []
    try:
        for turn, victim in enumerate(cluster.nodes):
            other = cluster.nodes[turn - 1]
            added = numbered(f"word-{turn}", 4000)
            words += added
            other.run("produce", "words", lines=added)
            copies += [start_example(victim), start_example(other)]
            wait_for("a transaction", lambda asked=other: has_begun(asked))
            victim.stop(signal.SIGKILL)
            copies[-1].kill()
            cluster.start()
            cluster.settle()
        copies.append(start_example(first))
        assert copies[-1].wait(3 * DEADLINE_S) == 0
        for copy in copies:
            copy.wait(DEADLINE_S)
    finally:
        for copy in copies:
            copy.kill()
            copy.wait()
    shouts = first.run("consume", "shouts", "--from=earliest", "--idle-timeout=2s").splitlines()
    assert sorted(shouts) == sorted(word.upper() for word in words)
