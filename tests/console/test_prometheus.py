"""Prometheus's own tool reads the metrics, the alert rules and the dashboard's queries."""

import json
import re
import subprocess
from pathlib import Path

DEPLOY = Path(__file__).parents[2] / "deploy"


def test_the_metrics_can_be_scraped(broker):
    broker.run("subscriptions", "create", 'a"}\\', 's",x="y')
    checked = subprocess.run(
        ["promtool", "check", "metrics"],
        input=broker.get("/metrics?detail=topics"),
        capture_output=True,
        check=False,
    )
    # Its linter knows only the older format, where a counter's help is under the name with _total.
    assert [line for line in checked.stderr.decode().splitlines() if "_total" not in line] == []


def test_the_rules_and_the_queries_are_valid(tmp_path):
    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    queries = [
        re.sub(r"\$__\w+", "1m", one["expr"]) for panel in panels for one in panel["targets"]
    ]
    rules = [{"record": f"query{n}", "expr": query} for n, query in enumerate(queries)]
    (path := tmp_path / "queries.yml").write_text(
        json.dumps({"groups": [{"name": "all", "rules": rules}]})
    )
    assert subprocess.call(["promtool", "check", "rules", DEPLOY / "alerts.yml", path]) == 0
