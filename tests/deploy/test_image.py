"""Builds the Dockerfile with Buildah, and runs the image.

The base images are made here with debootstrap, under the names that the Dockerfile gives, so no image registry is needed.
The Rust image gets this machine's toolchain and a vendored copy of the crates. The release build takes many minutes. To leave
it out, set IMAGE_BINARY to a binary that runs on Debian 12.
"""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import pages
from brokers import Server
from clusters import wait_for

pytestmark = pytest.mark.long

RUST_IMAGE, BASE_IMAGE = re.findall(r"(?m)^FROM (\S+)", (pages.ROOT / "Dockerfile").read_text())
VENDORED = """
[source.crates-io]
replace-with = "vendored"
[source.vendored]
directory = "/vendor"
"""


def run(*command, **options):
    """Returns the command's output. Its errors go to the test's."""
    pipe = subprocess.PIPE
    return subprocess.run(command, check=True, stdout=pipe, text=True, **options).stdout.strip()


class Buildah:
    """Keeps its images in a directory of its own. Its chroot isolation also works inside a container."""

    def __init__(self, directory):
        self.directory = directory
        storage = [
            f"--root={directory}/images",
            f"--runroot={directory}/run",
            "--storage-driver=vfs",
        ]
        self.prefix = ["env", "BUILDAH_ISOLATION=chroot", "buildah", *storage]

    def __call__(self, *words):
        return run(*self.prefix, *words)

    def make_base_image(self):
        container = self("from", "scratch")
        run("debootstrap", "--variant=minbase", "bookworm", self("mount", container))
        self("config", "--env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin", container)
        self("commit", "--rm", container, BASE_IMAGE)

    def make_rust_image(self):
        version = re.fullmatch(r"rust:([\d.]+)-bookworm", RUST_IMAGE)[1]
        assert run("rustc", "--version").startswith(f"rustc {version}.")
        container = self("from", "--pull-never", BASE_IMAGE)
        install = "apt-get update && apt-get install -y --no-install-recommends build-essential"
        self("run", "--network=host", container, "sh", "-c", install)
        root, toolchain = Path(self("mount", container)), Path(run("rustc", "--print=sysroot"))
        for part in ("bin", "lib"):
            shutil.copytree(toolchain / part, root / "usr/local" / part, dirs_exist_ok=True)
        vendor = ["cargo", "vendor", "--quiet", "--locked", "--respect-source-config"]
        run(*vendor, root / "vendor", cwd=pages.ROOT)
        (root / "cargo").mkdir()
        (root / "cargo" / "config.toml").write_text(VENDORED)
        self("config", "--env=CARGO_HOME=/cargo", container)
        self("commit", "--rm", container, RUST_IMAGE)

    def build(self):
        self.make_base_image()
        options = ["--pull-never", "--network=host", "--format=docker", "--tag=geminga"]
        if prebuilt := os.environ.get("IMAGE_BINARY"):
            (programs := self.directory / "prebuilt" / "out" / "bin").mkdir(parents=True)
            shutil.copy(prebuilt, programs / "geminga")
            options += [f"--build-context=build={self.directory}/prebuilt"]
        else:
            self.make_rust_image()
        self("build", *options, pages.ROOT)


class Container(Server):
    """The image's own command, in a private network. Its volume outlives it."""

    kind = "container"

    def __init__(self, buildah, directory):
        super().__init__(directory)
        self.buildah, self.variables = buildah, []
        self.config = json.loads(buildah("inspect", "--type=image", "geminga"))["Docker"]["config"]
        self.name = buildah("from", "--pull-never", "geminga")
        # As in Docker, a new volume starts as a copy of the image's directory.
        (place,), self.volume = self.config["Volumes"], directory / "volume"
        run("cp", "--archive", buildah("mount", self.name) + place, self.volume)
        self.mount = f"--volume={self.volume}:{place}"

    def command(self):
        network = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        options = ["--network=host", self.mount, *(f"--env={one}" for one in self.variables)]
        words = self.config["Entrypoint"] + self.config["Cmd"]
        return [*network, *self.buildah.prefix, "run", *options, self.name, "--", *words]

    def launch(self):
        self.log.unlink(missing_ok=True)
        super().launch()

    def serves(self):
        return " is serving" in self.log.read_text()

    def in_network(self, *command, **options):
        return run("nsenter", f"--net=/proc/{self.pid}/ns/net", *command, **options)

    def broker_pid(self):
        """Buildah runs the broker as its last descendant."""
        pid = self.pid
        while children := "".join(
            map(Path.read_text, Path(f"/proc/{pid}/task").glob("*/children"))
        ):
            pid = int(children.split()[0])
        return pid

    def end(self, how):
        os.kill(self.broker_pid(), how)
        wait_for("the container to end", self.has_exited)
        return self.stop(how)


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    made = Buildah(tmp_path_factory.mktemp("buildah"))
    try:
        made.build()
        yield made
    finally:
        made("rm", "--all")
        shutil.rmtree(made.directory)


@pytest.fixture
def container(buildah, tmp_path):
    made = Container(buildah, tmp_path)
    yield made
    if made.pid and not made.has_exited():
        made.end(signal.SIGKILL)
    print(made.log_tail())
    shutil.rmtree(made.volume)


def test_the_image_does_not_serve_without_authentication_unless_told_to(container):
    container.launch()
    wait_for("the broker to exit", container.has_exited)
    assert container.stop(signal.SIGKILL) == 2
    assert "allow-unauthenticated" in container.log.read_text().replace("_", "-")


def test_the_image_keeps_messages_in_its_volume(container, binary):
    container.variables = re.findall(r"-e (\S+)", pages.block("docs/operations.md", "Installing 2"))
    container.start()
    assert Path(f"/proc/{container.broker_pid()}").stat().st_uid == 10001
    listening = re.findall(r"LISTEN .* 0\.0\.0\.0:(\d+) ", container.in_network("ss", "-ltn"))
    assert {f"{port}/tcp" for port in listening} == {*container.config["ExposedPorts"]}
    container.in_network(binary, "produce", "demo", input="hello\n")
    assert container.end(signal.SIGTERM) == 0
    assert any(container.volume.iterdir())

    container.start()
    assert container.in_network("kcat", "-b", "127.0.0.1:9092", "-C", "-t", "demo", "-e") == "hello"


def test_the_image_has_what_the_chart_and_compose_use(buildah):
    container = buildah("from", "--pull-never", "geminga")
    script = "test -s /etc/ssl/certs/ca-certificates.crt && command -v geminga sh cat"
    assert len(buildah("run", container, "bash", "-c", script).splitlines()) == 3
