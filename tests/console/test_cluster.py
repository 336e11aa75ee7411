"""The console's view of a cluster, in Chromium."""

import re
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

from confluent_kafka import Consumer
from playwright.sync_api import expect
from steps import (
    MARKUP,
    column,
    confirm,
    expect_tile,
    fill_in,
    follow,
    full,
    press,
    region,
    rows,
    visit,
)

sys.path.append(str(Path(__file__).parents[1] / "suites"))

from replica_clusters import ReplicatedCluster

STATUS = re.compile(r"/admin/v2/cluster\?")


def test_a_single_broker_shows_no_cluster(page, broker):
    with page.expect_response(STATUS):
        page.goto(broker.admin_url)
    expect(rows(page, "Tenants")).to_contain_text(["public"])
    expect(region(page, "Cluster")).to_have_count(0)
    expect(page.get_by_role("alert")).to_have_count(0)
    page.goto(f"{broker.admin_url}/console/#/cluster")
    expect(page.get_by_role("alert")).to_contain_text("runs alone")


def test_a_replicated_cluster_shows_its_leaders_and_a_broker_that_is_down(page, stopped, tmp_path):
    flags = ["--memory=256M", "--segment-size=8M", "--rack=east"]
    with ReplicatedCluster(tmp_path / "cluster", Path(stopped.binary), flags) as cluster:
        cluster.found(3)
        stopped.admin_url = cluster.nodes[0].variables()["GEMINGA_ADMIN_URL"]
        page.goto(stopped.admin_url)
        expect(region(page, "Cluster")).to_contain_text("served, with 3 replicas in sync")
        expect(rows(page, "Cluster")).to_contain_text([re.compile("ready.*east")] * 3)
        follow(page, "Cluster", "See the shards and their replicas")
        expect(rows(page, "Shards")).to_contain_text(["1, 2, 3"] * 3 + ["catalog"])
        cluster.nodes[2].stop(signal.SIGKILL)
        expect(rows(page, "Replicas that are not in sync")).to_contain_text(["down"] * 4)
        expect(region(page, "Brokers")).to_contain_text("Fewer than 3 replicas are in sync")
        cluster.nodes[1].stop(signal.SIGKILL)
        expect(region(page, "Brokers")).to_contain_text("The catalog has no leader")


def test_any_broker_shows_the_clients_and_messages_of_all(page, stopped, tmp_path):
    flags = ["--memory=256M", "--segment-size=8M"]
    with ReplicatedCluster(tmp_path / "cluster", Path(stopped.binary), flags) as cluster:
        cluster.found(3)
        variables = cluster.nodes[0].variables()
        stopped.url, stopped.admin_url = variables["GEMINGA_URL"], variables["GEMINGA_ADMIN_URL"]
        stopped.run("topics", "create", "t", "--partitions=6")
        stopped.spawn("consume", "t", "--subscription=s", "--name=everywhere")
        visit(page, stopped, "connections")
        expect(column(page, "Clients", "Activity")).to_have_text([re.compile("Consumes s")])
        page.goto("about:blank")
        settings = {"group.id": "g", "client.id": "member", "enable.auto.commit": False}
        address = f"127.0.0.1:{cluster.nodes[1].kafka_port}"
        with closing(Consumer(settings | {"bootstrap.servers": address})) as member:
            member.subscribe(["t"])
            deadline = time.monotonic() + 60
            while not member.assignment():
                assert time.monotonic() < deadline
                member.poll(0.1)
            for node in cluster.nodes:
                stopped.admin_url = node.variables()["GEMINGA_ADMIN_URL"]
                visit(page, stopped, "topic", full("t"))
                expect(column(page, "Clients", "Name")).to_have_text(["everywhere", "member"])
                expect(column(page, "Subscriptions", "Name")).to_have_text(["g", "s"])
                expect_tile(page, "Consumers", 2)
                page.goto("about:blank")
        visit(page, stopped, "topic", full("t"))
        for index in range(6):
            fill_in(page, "Send a message…", {"Payload": f"m{index}", "Partition": f"{index}"})
            confirm(page, "Send")
        expect(column(page, "Messages", "Payload")).to_have_text([f"m{n}" for n in range(6)])
        press(page, "Open offset 0 of partition 4")
        expect(region(page, "Payload")).to_have_text("m4")
        visit(page, stopped, "connections")
        expect(page.get_by_role("heading", level=1)).to_have_text("All / Connections")
        expect(rows(page, "Clients")).to_contain_text(["everywhere"])
        cluster.nodes[0].send_signal(signal.SIGSTOP)
        # The others name it as unreachable only until they have dropped it from the cluster.
        answer = stopped.call("connections?protocol=native")
        cluster.nodes[0].send_signal(signal.SIGCONT)
        assert [one["name"] for one in answer["connections"]] == ["everywhere"]


def test_a_broker_whose_clients_are_missing_is_named(page, broker):
    answer = {"total": 0, "connections": [], "unreachableBrokers": [2]}
    page.route(re.compile(r"/admin/v2/connections\?"), lambda route: route.fulfill(json=answer))
    visit(page, broker, "connections")
    expect(region(page, "Clients")).to_contain_text("Broker 2 does not answer")


def test_rebuilds_and_lag_are_shown_and_racks_and_addresses_stay_text(page, broker):
    member = {"number": 1, "state": "ready", "shards": [0], "replicas": [0], "rack": MARKUP}
    replicas = [
        {"broker": 1, "state": "in-sync", "lagEntries": 0},
        {"broker": 2, "state": "lagging", "lagEntries": 1234},
        {"broker": 3, "state": "rebuilding", "lagEntries": 9},
    ]
    status = {
        "mode": "replicated",
        "shards": 1,
        "replicas": 3,
        "unserved": [],
        "underReplicated": [0],
        "brokers": [member | {"addresses": {"peer": MARKUP}}],
        "groups": [{"shard": 0, "leader": 1, "term": 2, "replicas": replicas}],
    }
    page.route(STATUS, lambda route: route.fulfill(json=status))
    page.goto(f"{broker.admin_url}/console/#/cluster")
    expect(region(page, "Brokers").get_by_role("cell", name=MARKUP)).to_have_count(2)
    expect(region(page, "Brokers")).to_contain_text("rebuilding 1 replica")
    behind = rows(page, "Replicas that are not in sync")
    expect(behind).to_contain_text([re.compile("lagging.*1,234"), "rebuilding"])


def test_a_stateless_cluster_shows_its_owners_and_its_trouble_with_etcd(page, broker):
    member = {"number": 7, "state": "ready", "addresses": {"http": "a:8080"}, "shards": [0, 2]}
    status = {"mode": "stateless", "shards": 3, "unserved": [1], "etcdAlarm": "NOSPACE"}
    answer = {"json": status | {"brokers": [member]}}
    page.route(STATUS, lambda route: route.fulfill(**answer))
    page.goto(broker.admin_url)
    expect(rows(page, "Cluster")).to_contain_text([re.compile("a:8080.*0, 2")])
    expect(region(page, "Cluster")).to_contain_text(re.compile("NOSPACE.*No broker serves 1 shard"))
    expect(region(page, "Cluster")).not_to_contain_text("eplica")
    answer.update(status=503, json={"reason": "this broker cannot reach etcd"})
    expect(region(page, "Cluster")).to_contain_text("cannot reach etcd")
