"""examples/cluster.py, used as it tells its user to."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "cluster.py"


@pytest.mark.parametrize(
    ("flags", "processes"), [([], 3), (["--stateless"], 5)], ids=["replicated", "stateless"]
)
def test_it_serves_until_ctrl_c_and_leaves_nothing_behind(
    binary, tmp_path, request, flags, processes
):
    def geminga(*words, **options):
        return subprocess.check_output([binary, *words], text=True, timeout=60, **options)

    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [EXAMPLE, *flags], env=variables, stdout=subprocess.PIPE, text=True
    ) as example:
        try:
            if flags:
                # SeaweedFS idles through most of its start, so that of the other tests starts meanwhile.
                request.getfixturevalue("backing")
            text = ""
            while "Ctrl-C" not in text:
                text += (line := example.stdout.readline())
                assert line, text
            brokers = re.findall(r"pid (\d+)  (geminga://\S+)  pulsar://\S+  (http://\S+)", text)
            assert len(brokers) == 3
            first, _, last = ([f"--url={url}", f"--admin-url={http}"] for _, url, http in brokers)
            geminga("produce", "demo", *first, input="hello\n")
            assert geminga("consume", "demo", "--from=earliest", "--count=1", *last) == "hello\n"
            listings = Path(f"/proc/{example.pid}/task").glob("*/children")
            children = [pid for listing in listings for pid in listing.read_text().split()]
            assert len(children) == processes
            os.kill(int(brokers[-1][0]), signal.SIGKILL)
            assert geminga("consume", "demo", "--from=earliest", "--count=1", *first) == "hello\n"
        finally:
            example.send_signal(signal.SIGINT)
        assert example.wait(60) == 0
    assert [pid for pid in children if Path(f"/proc/{pid}").exists()] == []
    assert list(tmp_path.iterdir()) == []


def test_it_names_a_binary_that_is_missing(tmp_path):
    command = [EXAMPLE, f"--binary={tmp_path / 'absent'}"]
    done = subprocess.run(command, check=False, capture_output=True, text=True)
    assert done.returncode == 2
    assert "absent is not a program" in done.stderr
