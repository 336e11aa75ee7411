"""Renders the chart. Helm is given no Kubernetes cluster, and contacts none."""

import functools
import json
import subprocess
import tempfile
from pathlib import Path

import yaml

import pages
import peers

CHART = pages.ROOT / "deploy" / "helm" / "geminga"
PAGE = "docs/kubernetes.md"
NAMESPACE = "shop"
IMAGE = {"image": {"repository": "example.com/geminga"}}


class RefusedError(Exception):
    """Helm has failed, and says why."""


@functools.cache
def helm_program():
    packages = Path(__file__).resolve().with_name("helm.txt")
    return peers.install_conda(peers.TARGET / "ci" / "helm", packages) / "helm"


def helm(*words, values):
    with tempfile.TemporaryDirectory() as home:
        command = [helm_program(), *words, CHART, f"--namespace={NAMESPACE}"]
        for number, one in enumerate(values):
            (path := Path(home) / f"{number}.json").write_text(json.dumps(one))
            command += [f"--values={path}"]
        done = subprocess.run(
            command, env={"HOME": home}, capture_output=True, text=True, check=False
        )
    if done.returncode != 0:
        raise RefusedError(done.stdout + done.stderr)
    return done.stdout


def documented(section):
    """The values that a section of the page shows."""
    return yaml.safe_load(pages.block(PAGE, section, "yaml"))


def render(*values, release="geminga"):
    """Later values override earlier ones."""
    text = helm("template", release, values=[IMAGE, *values])
    return [one for one in yaml.safe_load_all(text) if one]


def of_kind(objects, kind):
    return [one for one in objects if one["kind"] == kind]


def selects(selector, labels):
    return selector.items() <= labels.items()
