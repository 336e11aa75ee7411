"""Runs the commands of the README and the manual in order, as a new user would, with the broker named by GEMINGA.

Each page gets an empty directory and one shell, in a private network where the default ports are free. Every `sh` and
`python` block runs, unless plan.toml gives the reason why it cannot. reader.sh does what a reader does without being told,
such as giving `geminga serve` its own terminal.

The tests need root, tests/cluster/requirements.txt, iproute2, curl, kcat and openssl. The long ones also need Java, Maven,
Kerberos, etcd and SeaweedFS.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import pages
import peers
import services
from networks import Hosts, Network

HERE = Path(__file__).resolve().parent
PLAN = tomllib.loads((HERE / "plan.toml").read_text())
COMMANDS = {"sh", "python"}
# Any other language would let a block of commands go unnoticed.
LANGUAGES = COMMANDS | {"", "go", "java", "json", "nginx", "properties", "rust", "toml", "yaml"}
HOSTS = {name: f"127.0.0.{n}" for n, name in enumerate(["one", "two", "three", "four", "five"], 1)}
HOSTS |= {"broker.example.com": "127.0.0.1", "east.example.com": "127.0.0.2"}
PAGE_TIMEOUT_S = 240


def key_of(block):
    return block.name if block.language == "sh" else f"{block.name} ({block.language})"


def steps(page):
    """The blocks that run, each with its part of the plan."""
    plan = PLAN.get(page, {})
    for block in [] if "not_run" in plan else pages.blocks(page):
        own = plan.get("blocks", {}).get(key_of(block), {})
        if (block.language in COMMANDS or "save_as" in own) and "not_run" not in own:
            yield block, own


def script_of(block, plan):
    lines = block.text.splitlines(keepends=True)
    kept = "".join(line for line in lines if not line.startswith((*plan.get("left_out", {}),)))
    text = pages.filled_in(kept, plan.get("replace", {}))
    if "save_as" in plan:
        text = f"cat >{plan['save_as']} <<END\n{text}END"
    elif block.language == "python":
        text = f"python - <<'END'\n{text}END"
    start = f'BLOCK={shlex.quote(str(block))}; echo "== $BLOCK"'
    return "\n".join([start, plan.get("before", ""), text, plan.get("after", "")])


def run_in_sandbox(directory, script, variables):
    """Returns the failures, and prints the output. No process outlives the shell."""
    for name in ("work", "var-lib", "mnt"):
        (directory / name).mkdir()
    # The examples write under /var/lib and /mnt.
    mounts = 'mount --bind "$HOME/var-lib" /var/lib\nmount --bind "$HOME/mnt" /mnt'
    parts = [(HERE / "reader.sh").read_text(), mounts, script, "stop_brokers\n"]
    (directory / "page.sh").write_text("\n".join(parts))
    (failures := directory / "failures").touch()
    sandbox = ["unshare", "--mount", "--pid", "--kill-child", "--mount-proc"]
    try:
        status = subprocess.call(
            [*sandbox, "bash", directory / "page.sh"],
            cwd=directory / "work",
            env=variables | {"HOME": str(directory)},
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            timeout=PAGE_TIMEOUT_S,
        )
    finally:
        for log in sorted(directory.glob("*.log")):
            print(f"-- {log.name}", *log.read_text().splitlines()[-15:], sep="\n")
        for name in ("work", "var-lib", "mnt"):
            shutil.rmtree(directory / name)
    return failures.read_text() or (f"the shell ended with {status}" if status else "")


@pytest.fixture(scope="session")
def variables(request, tmp_path_factory):
    """The reader's environment. It enters the private network, so it first installs what the tests need."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    programs = tmp_path_factory.mktemp("bin")
    (programs / "geminga").symlink_to(Path(os.environ["GEMINGA"]).resolve(strict=True))
    if any(item.get_closest_marker("long") for item in request.session.items):
        peers.write_kafka_scripts(programs)
        services.install()
    path = [programs, Path(sys.executable).parent, os.environ["PATH"], services.HOME / "bin"]
    with closing(Network()):
        hosts = Hosts(programs / "hosts")
        hosts.write(HOSTS)
        hosts.use()
        yield {
            "PATH": ":".join(map(str, path)),
            "REPOSITORY": str(pages.ROOT),
            "ALLOWED_CPUS": " ".join(map(str, os.sched_getaffinity(0))),
            "FIRST_CPU": str(min(os.sched_getaffinity(0))),
            # A broker would otherwise fill over 100 MiB of disk for each shard as it starts.
            "GEMINGA_SEGMENT_SIZE": "8M",
        }


def start_services(stack, directory):
    """Returns the variables for an etcd, and for an object store with the bucket `bucket`."""
    etcd, store = stack.enter_context(services.running(directory))
    store.create_bucket("bucket")
    found = dict(one.split("=", 1) for one in services.store_variables(store.port))
    return found | {"ETCD": f"http://127.0.0.1:{etcd.port}"}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.long] * ("long" in PLAN.get(page, {})))
        for page in pages.all_pages()
        if any(steps(page))
    ],
)
def test_every_command_works(page, variables, tmp_path):
    plan, found = PLAN.get(page, {}), list(steps(page))
    starts_a_broker = re.search(r"(?m)^geminga serve", found[0][0].text)
    setup = plan.get("setup", "" if starts_a_broker else "geminga serve")
    script = "\n".join([setup, *(script_of(block, own) for block, own in found)])
    with ExitStack() as stack:
        more = start_services(stack, tmp_path) if plan.get("services") else {}
        assert run_in_sandbox(tmp_path, script, variables | more) == ""


@pytest.mark.parametrize(
    "script",
    [
        "geminga topics list --no-such-flag",
        "export TOKEN=$(geminga tokens create --secret-key missing.key --subject admin)",
        "geminga serve --super-users admin",
        "geminga serve\ncurl http://127.0.0.1:8080/admin/v2/tenants/missing",
    ],
)
def test_a_command_that_fails_is_noticed(script, variables, tmp_path):
    assert "status" in run_in_sandbox(tmp_path, script, variables)


def test_the_plan_matches_the_pages():
    assert {*PLAN} <= {*pages.all_pages()}
    for page in pages.all_pages():
        plan, blocks = PLAN.get(page, {}), {key_of(one): one for one in pages.blocks(page)}
        assert {*plan} <= {"not_run", "long", "services", "setup", "blocks"}, page
        assert {one.language for one in blocks.values()} <= LANGUAGES, page
        for key, own in plan.get("blocks", {}).items():
            assert key in blocks, f"{page} has no block called {key!r}"
            assert {*own} <= {"not_run", "left_out", "replace", "before", "after", "save_as"}, key
            for text in [*own.get("replace", {}), *own.get("left_out", {})]:
                assert text in blocks[key].text, f"{blocks[key]} no longer has {text!r}"
