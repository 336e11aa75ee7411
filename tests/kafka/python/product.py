"""Geminga's own command line, for the tests that Kafka has no part in."""

import json
import os
import subprocess

from harness import DEADLINE_S


def geminga(words, lines=()):
    command = [os.environ["GEMINGA"], *words.split()]
    stdin = b"".join(line + b"\n" for line in lines)
    return subprocess.check_output(command, input=stdin, timeout=DEADLINE_S).splitlines()


def described(words):
    return json.loads(b"".join(geminga(f"{words} --json")))
