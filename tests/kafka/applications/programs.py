"""Installs the applications' packages under target/kafka, and gives the commands that run them."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent.parent / "suites"))

from brokers import JAVA
from runner import ROOT, install_jars

TARGET = ROOT / "target" / "kafka" / "applications"
# The two checks that are left out find fault only with the published jars.
JAVAC = ["javac", "--release", "17", "-proc:none", "-Xlint:all,-classfile,-path", "-Werror"]


@functools.cache
def class_path(name: str) -> str:
    """Fetches the jars that a folder's POM names, and compiles the folder's sources."""
    jars = install_jars(TARGET / name / "jars", HERE / name / "pom.xml") / "*"
    classes = TARGET / name / "classes"
    if classes.exists():
        shutil.rmtree(classes)
    if sources := sorted((HERE / name).glob("*.java")):
        subprocess.run([*JAVAC, "-cp", jars, "-d", classes, *sources], check=True)
    return f"{classes}:{jars}"


def java(name: str, main: str) -> list[str]:
    # A killed JVM leaves its temporary files behind, so they go in its working directory.
    own_files = ["-Djava.io.tmpdir=.", "-XX:-UsePerfData"]
    times = "-Dorg.slf4j.simpleLogger.showDateTime=true"
    return [*JAVA, *own_files, times, "-cp", class_path(name), main]


@functools.cache
def franz() -> list[str]:
    binary = TARGET / "franz"
    subprocess.run(["go", "build", "-buildvcs=false", "-o", binary], cwd=HERE / "franz", check=True)
    return [str(binary)]


def librdkafka() -> list[str]:
    return [sys.executable, str(HERE / "librdkafka" / "upper_case.py")]


# As a script, it lints the Java sources by compiling them.
if __name__ == "__main__":
    for folder in sorted({source.parent.name for source in HERE.glob("*/*.java")}):
        class_path(folder)
