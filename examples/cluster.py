#!/usr/bin/env python3
"""Runs a cluster of three brokers on loopback until Ctrl-C, and then removes its data.

The brokers replicate to each other, and need no other process. With --stateless they keep everything in etcd and
SeaweedFS instead. If etcd and SeaweedFS's weed are not on the PATH, micromamba then installs them under target.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests" / "suites"))

import services
from brokers import BrokerError
from clusters import Cluster
from replica_clusters import ReplicatedCluster

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def interrupt(*_: object) -> None:
    """Only once, so that a second Ctrl-C does not cut the cleaning up short."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


@contextmanager
def replicated(directory: Path, binary: Path) -> Iterator[ReplicatedCluster]:
    with ReplicatedCluster(directory, binary, ["--cluster-name=example"]) as cluster:
        cluster.found(3)
        yield cluster


@contextmanager
def stateless(directory: Path, binary: Path) -> Iterator[Cluster]:
    services.install()
    print("Starting etcd and SeaweedFS, which takes about 20 s", file=sys.stderr)
    with (
        services.running(directory) as (etcd, store),
        Cluster(directory, binary, etcd, store, "example") as cluster,
    ):
        cluster.grow(3)
        yield cluster


def describe(cluster: Cluster | ReplicatedCluster) -> str:
    lines = ["Three brokers are serving"]
    for node in cluster.nodes:
        found = node.variables()
        urls = [found[name] for name in ("GEMINGA_URL", "PULSAR_URL", "GEMINGA_ADMIN_URL")]
        lines += [f"  pid {node.pid}  {'  '.join(urls)}  Kafka at {found['KAFKA_BOOTSTRAP']}"]
        lines[-1] += f"  {found['AMQP_URL']}"
    first = cluster.nodes[0].variables()
    url, admin_url = first["GEMINGA_URL"], first["GEMINGA_ADMIN_URL"]
    lines += [
        f"The console is at {admin_url}/console/, and the logs are under {cluster.directory}",
        "Try, in another terminal:",
        f"  export GEMINGA_URL={url} GEMINGA_ADMIN_URL={admin_url}",
        "  echo hello | geminga produce demo",
        f"  kill -9 {cluster.nodes[-1].pid}",
        "  geminga consume demo --from earliest --count 1",
        "  geminga cluster status",
        "Ctrl-C stops everything and removes its data.",
    ]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--binary",
        default=os.environ.get("GEMINGA", shutil.which("geminga") or "target/release/geminga"),
        help="by default GEMINGA, then geminga on the PATH, then target/release/geminga",
    )
    parser.add_argument(
        "--stateless",
        action="store_true",
        help="keep messages in SeaweedFS, and the catalog in etcd",
    )
    options = parser.parse_args()
    name, running = options.binary, stateless if options.stateless else replicated
    if not (binary := shutil.which(name) or shutil.which(ROOT / name)):
        parser.error(f"{name} is not a program; run `cargo build --release`, or give --binary")
    for number in SIGNALS:
        signal.signal(number, interrupt)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="geminga-cluster-") as directory,
            running(Path(directory), Path(binary).resolve()) as cluster,
        ):
            print(describe(cluster), flush=True)
            while True:
                signal.pause()
    except KeyboardInterrupt:
        return 0
    except (BrokerError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
