"""Installs the peers, the loads and the plotting library under target/perf."""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

PERF = Path(__file__).resolve().parent
ROOT = PERF.parent
HOME = ROOT / "target" / "perf"
VERSIONS = {"kafka": "4.2.1", "pulsar": "4.2.4", "rabbitmq": "4.2.5", "nats": "2.15.3"}


class Absent(Exception):
    """Something is not installed, and cannot be."""


def call(*command: str | Path, **variables: str) -> None:
    if not shutil.which(command[0]):
        raise Absent(f"{command[0]} is not installed")
    done = subprocess.run(
        command, check=False, capture_output=True, text=True, env=os.environ | variables
    )
    if done.returncode != 0:
        print(done.stdout[-2000:], done.stderr[-2000:], file=sys.stderr)
        raise Absent(f"{Path(command[0]).name} could not install it")


def once(name: str, recipe: str, make: Callable[[Path], None]) -> Path:
    """Makes a directory, unless it was made from the same recipe."""
    home, stamp = HOME / name, hashlib.sha256(recipe.encode()).hexdigest()
    done = HOME / f"{name}.done"
    if not (home.exists() and done.exists() and done.read_text() == stamp):
        print(f"installing {name}", file=sys.stderr, flush=True)
        shutil.rmtree(home, ignore_errors=True)
        HOME.mkdir(parents=True, exist_ok=True)
        make(home)
        done.write_text(stamp)
    return home


def jars(name: str, pom: Path) -> Path:
    if not shutil.which("java"):
        raise Absent("java is not installed")
    fetch = ["mvn", "-q", "-B", "-f", str(pom), "dependency:copy-dependencies"]
    return once(name, pom.read_text(), lambda home: call(*fetch, f"-DoutputDirectory={home}"))


def load() -> str:
    """Returns its class path."""
    libraries = f"{jars('clients', PERF / 'load/pom.xml')}/*"
    sources = sorted((PERF / "load").glob("*.java"))
    javac = ["javac", "-Xlint:all,-path,-classfile", "-Werror", "-cp", libraries]
    recipe = "".join(source.read_text() for source in sources)
    return f"{once('load', recipe, lambda home: call(*javac, '-d', home, *sources))}:{libraries}"


def peer(name: str) -> Path:
    version = VERSIONS[name]
    match name:
        case "kafka":
            return jars(name, PERF / "peers/kafka/pom.xml")
        case "pulsar":
            return jars(name, ROOT / "tests/pulsar/peer/pom.xml")
        case "rabbitmq":
            create = ["micromamba", "create", "--yes", "--override-channels", "-c", "conda-forge"]
            package = f"rabbitmq-server={version}"
            return once(name, version, lambda home: call(*create, "--prefix", home, package))
        case _:
            module = f"github.com/nats-io/nats-server/v2@v{version}"
            return once(name, version, lambda home: call("go", "install", module, GOBIN=str(home)))


def bare_loop() -> Path:
    """Returns the program."""
    source = PERF / "bare_loop.rs"

    def make(home: Path) -> None:
        home.mkdir()
        call("rustc", "-O", "--edition=2024", "--out-dir", home, source)

    return once("bare-loop", source.read_text(), make) / "bare_loop"


def kafka_tools() -> Path:
    return jars("kafka-tools", PERF / "peers/kafka-tools/pom.xml")


def perf_test() -> Path:
    return jars("perf-test", PERF / "peers/perf-test/pom.xml")


def plotter() -> Path:
    """Returns a Python that has matplotlib."""
    needs = PERF / "requirements.txt"

    def make(home: Path) -> None:
        call(sys.executable, "-m", "venv", home)
        call(home / "bin/pip", "install", "--quiet", "-r", needs)

    return once("plots", needs.read_text(), make) / "bin/python"
