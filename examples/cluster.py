#!/usr/bin/env python3
"""Runs etcd, SeaweedFS and three brokers on loopback until Ctrl-C, and then removes their data.

If etcd and SeaweedFS's weed are not on the PATH, micromamba installs them under target.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests" / "suites"))

import services
from brokers import BrokerError
from clusters import Cluster

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def interrupt(*_: object) -> None:
    """Only once, so that a second Ctrl-C does not cut the cleaning up short."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def describe(cluster: Cluster) -> str:
    lines = ["Three brokers are serving"]
    for node in cluster.nodes:
        found = node.variables()
        urls = [found[name] for name in ("GEMINGA_URL", "PULSAR_URL", "GEMINGA_ADMIN_URL")]
        lines += [f"  pid {node.pid}  {'  '.join(urls)}  Kafka at {found['KAFKA_BOOTSTRAP']}"]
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
    name = parser.parse_args().binary
    if not (binary := shutil.which(name) or shutil.which(ROOT / name)):
        parser.error(f"{name} is not a program; run `cargo build --release`, or give --binary")
    for number in SIGNALS:
        signal.signal(number, interrupt)
    try:
        services.install()
        print("Starting etcd and SeaweedFS, which takes about 20 s", file=sys.stderr)
        with (
            tempfile.TemporaryDirectory(prefix="geminga-cluster-") as directory,
            services.running(Path(directory)) as (etcd, store),
            Cluster(Path(directory), Path(binary).resolve(), etcd, store, "example") as cluster,
        ):
            cluster.grow(3)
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
