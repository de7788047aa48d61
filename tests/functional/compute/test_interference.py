"""Readiness while something on the host, or Nova, keeps host mode from serving any guest."""

import json
from unittest import mock

import pytest

from metadata_proxy.privileged.nft_rules import TABLE
from tests.support import wait
from tests.support.agent import DHCP_WORKER
from tests.support.deployment import past_503

ADDRESS = "10.0.0.5"


@pytest.fixture(scope="module")
def vm(running):
    return running.boot(running.network("10.0.0.0/24"), ADDRESS).configure()


def wait_reported(site, part, text, meanwhile=lambda: None):
    def is_reported():
        meanwhile()
        status, body = site.health("/readyz")
        return status == 503 and text in json.loads(body)["failing"].get(part, "")

    wait.until(is_reported, 60, f"{part}: {text}", interval=0.1)


def assert_leases(vm):
    assert vm.wire.offered(vm.mac, seconds=30, resend=0.1) == ADDRESS


def test_readiness_covers_the_dhcp_workers_own_connection_to_nova(running, vm):
    assert past_503(vm.fetch).status == 200
    running.wait_synced()
    with mock.patch.object(running.nova, "secret", "changed"):
        assert vm.fetch().status == 403
        wait_reported(running, "nova", "shared secret")
    running.wait_synced()


def test_foreign_chain_that_takes_guest_frames_is_reported(running, vm):
    hook = f'type filter hook ingress device "{vm.outer}" priority -600'
    running.host.run(
        "nft", f"table netdev theirs {{ chain early {{ {hook}; udp dport 67 drop; }}; }}"
    )
    try:
        wait_reported(running, "rules", "netdev theirs early")
    finally:
        running.host.run("nft", "delete table netdev theirs")
    running.wait_synced()


@pytest.mark.long
def test_tc_filter_that_takes_guest_frames_is_reported(running, vm):
    running.host.run("tc", "qdisc", "add", "dev", vm.outer, "ingress")
    try:
        rule = f"filter add dev {vm.outer} ingress u32 match u32 0 0 action mirred egress redirect"
        running.host.run("tc", *rule.split(), "dev", "lo")
        wait_reported(running, "rules", f"a tc filter on {vm.outer}")
    finally:
        running.host.run("tc", "qdisc", "del", "dev", vm.outer, "ingress")
    running.wait_synced()


def test_damaged_nftables_table_is_repaired_and_reported_when_repeated(running, vm):
    for command in (
        f"add table {TABLE} {{ flags dormant; }}",
        f"flush map {TABLE} by_mark",
        "flush ruleset",
    ):
        whole = running.host.rules()
        # A running worker could repair the table before the test has read the damage.
        (worker := running.agent.child(DHCP_WORKER)).suspend()
        try:
            running.host.run("nft", command)
            damaged = running.host.rules()
        finally:
            worker.resume()
        assert damaged != whole
        wait.until(lambda old=damaged: running.health("/readyz") and running.host.rules() != old)
        assert_leases(vm)
    wait_reported(running, "rules", "keeps removing")


def test_service_device_set_down_is_restored_and_reported_when_repeated(running, vm):
    wait_reported(
        running, "gate", "keeps setting", lambda: running.host.ip("link set mp-stack down")
    )
    running.host.ip("link set mp-frames down")
    assert_leases(vm)
    assert past_503(vm.fetch).status == 200


@pytest.mark.long
def test_the_host_is_ready_again_once_the_interference_stops(site):
    site.start()
    site.boot(site.network("10.0.0.0/24"), ADDRESS)
    wait_reported(site, "gate", "keeps setting", lambda: site.host.ip("link set mp-stack down"))
    wait_reported(site, "rules", "keeps removing", lambda: site.host.run("nft", "flush ruleset"))
    site.wait_synced()
