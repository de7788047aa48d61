"""The desired state converges on Neutron's, even if messages are late, repeated or lost."""

import uuid
from dataclasses import replace
from ipaddress import ip_network

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from metadata_proxy.agents.network.desired_state import DesiredState
from metadata_proxy.model.network import Network, NetworkSnapshot, Subnet
from metadata_proxy.model.port import DHCP_OWNER, FixedIp, Port

NETWORKS = st.sampled_from(["a", "b"])
PICK = st.integers(0, 50)


def subnet(number):
    return Subnet(f"subnet-{number}", ip_network(f"10.0.{number}.0/24"), dhcp=True)


def port(number, network_id="a", subnet_number=0):
    address = FixedIp(f"subnet-{subnet_number}", f"10.0.{subnet_number}.{number}")
    return Port(str(uuid.UUID(int=number)), network_id, f"mac-{number}", (address,), revision=1)


def snapshot(*ports, network_id="a", subnets=1):
    network = Network(network_id, tuple(map(subnet, range(subnets))))
    return NetworkSnapshot(network, {each.id: each for each in ports})


class Agent:
    """A DesiredState, with a record of the callbacks that it makes."""

    def __init__(self, on_disk=()):
        self.reports, self.changed, self.wants_sync = set(), set(), False
        self.state = DesiredState(
            {key: {0} for key in on_disk}, self, self._change, self._want_sync
        )

    def add(self, port, *, urgent):
        self.reports.add(port.id)

    def withdraw(self, port_id):
        self.reports.discard(port_id)

    def _change(self, network_id, priority):
        self.changed.add(network_id)

    def _want_sync(self):
        self.wants_sync = True

    def sync(self, *snapshots):
        self.state.synced(snapshots, self.state.next_tick(), may_remove=True)

    def serve(self, view):
        self.state.queue_ready_reports(
            view, self.state.unreported(view.network.id, view.ports.values())
        )


def pick(items, number):
    return list(items)[number % len(items)]


class Cloud(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.subnets, self.ports, self.ours = {"a": 1, "b": 1}, {}, {"a", "b"}
        self.made, self.casts = 0, []
        self.restart()
        self.agent.sync(*map(self.snapshot, sorted(self.ours)))

    def snapshot(self, network_id):
        ports = (each for each in self.ports.values() if each.network_id == network_id)
        return snapshot(*ports, network_id=network_id, subnets=self.subnets[network_id])

    @precondition(lambda self: self.made % 4 == 3)
    @rule()
    def restart(self):
        self.agent, self.replies, self.views = Agent(), [], []
        self.notified, self.notified_deleted, self.written = {}, set(), {}

    @rule(network_id=NETWORKS, number=PICK)
    def create_port(self, network_id, number):
        self.made += 1
        self._store(port(self.made, network_id, number % self.subnets[network_id]))

    @precondition(lambda self: self.ports)
    @rule(number=PICK)
    def change_port(self, number):
        old = pick(self.ports.values(), number)
        self._store(replace(old, mac=f"{old.mac}+", revision=old.revision + 1))

    def _store(self, new):
        self.ports[new.id] = new
        self.casts.append(("port_changed", new))

    @precondition(lambda self: self.ports)
    @rule(number=PICK)
    def delete_port(self, number):
        old = self.ports.pop(pick(self.ports, number))
        self.casts.append(("port_deleted", old.network_id, old.id))

    @rule(network_id=NETWORKS)
    def add_subnet(self, network_id):
        self.subnets[network_id] += 1
        self.casts.append(("network_changed", network_id))

    @rule(network_id=NETWORKS)
    def move(self, network_id):
        self.ours ^= {network_id}
        self.casts.append(
            ("network_scheduled" if network_id in self.ours else "network_left", network_id)
        )

    @precondition(lambda self: self.casts)
    @rule(numbers=st.lists(PICK, min_size=1, max_size=4))
    def deliver(self, numbers):
        """Deliver some casts. None is consumed, so each can arrive late, twice or never."""
        state = self.agent.state
        for method, *arguments in (pick(self.casts[::-1], number) for number in numbers):
            if method == "port_changed":
                state.port_changed(new := arguments[0], cast=True)
                if state.view(new.network_id):
                    notified = self.notified.setdefault(new.network_id, {})
                    notified[new.id] = max(new.revision, notified.get(new.id, 0))
                continue
            getattr(state, method)(*arguments)
            if method == "port_deleted":
                self.notified_deleted.add(arguments[1])

    @rule(network_id=st.none() | NETWORKS)
    def ask(self, network_id):
        asked = [network_id] if network_id else sorted(self.ours)
        self.replies.append(
            (network_id, self.agent.state.next_tick(), [*map(self.snapshot, asked)])
        )

    @precondition(lambda self: self.replies)
    @rule(number=PICK)
    def answer(self, number):
        network_id, began, snapshots = self.replies.pop(number % len(self.replies))
        if network_id:
            self.agent.state.fetched(network_id, snapshots[0], began)
        else:
            self.agent.state.synced(snapshots, began, may_remove=True)

    @precondition(lambda self: self.ports)
    @rule(number=PICK, event=st.sampled_from(["change_port", "delete_port"]), refetch=st.booleans())
    def overtake_a_fetch(self, number, event, refetch):
        """Deliver a cast during a fetch, which random steps alone would seldom do."""
        self.ask(network_id := pick(self.ports.values(), number).network_id)
        getattr(self, event)(number)
        self.deliver([0])
        if refetch:
            self.ask(network_id)
            self.answer(-1)
        self.answer(-1)

    @rule(network_id=NETWORKS, at_once=st.booleans())
    def begin_serving(self, network_id, at_once):
        if (view := self.agent.state.view(network_id)) and view.network:
            self.views = [*(v for v in self.views if v.network.id != network_id), view]
            if at_once:
                self.finish_serving(-1)

    @precondition(lambda self: self.views)
    @rule(number=PICK)
    def finish_serving(self, number):
        view, before = self.views.pop(number % len(self.views)), set(self.agent.reports)
        self.written |= view.ports
        self.agent.serve(view)
        if self.agent.reports - before:
            now = self.agent.state.view(view.network.id)
            assert (now.network, now.needs_fetch, view.needs_fetch) == (view.network, False, False)

    def held(self):
        views = map(self.agent.state.view, self.agent.state.networks())
        return {key: each for view in views for key, each in view.ports.items()}

    @invariant()
    def no_notification_is_undone(self):
        held, present = self.held(), self.agent.state.networks()
        self.notified = {key: some for key, some in self.notified.items() if key in present}
        assert not held.keys() & self.notified_deleted
        for key, each in held.items():
            assert each.revision >= self.notified.get(each.network_id, {}).get(key, 0)

    @invariant()
    def only_what_is_served_and_current_awaits_a_report(self):
        held = self.held()
        for key in self.agent.reports:
            assert held.get(key) == self.written[key]

    def teardown(self):
        state = self.agent.state
        self.agent.sync(*map(self.snapshot, sorted(self.ours)))
        assert set(state.networks()) == self.ours
        for network_id in self.ours:
            view, truth = state.view(network_id), self.snapshot(network_id)
            assert (view.network, view.ports, view.needs_fetch) == (
                truth.network,
                truth.ports,
                False,
            )
            self.agent.serve(view)
        assert self.agent.reports == self.held().keys()


TestCloud = Cloud.TestCase
TestCloud.settings = settings(max_examples=150, stateful_step_count=40)


def serving(*ports):
    agent = Agent()
    agent.sync(snapshot(*ports))
    return agent, agent.state


def test_a_port_on_an_unknown_subnet_stops_reports_until_a_later_fetch():
    agent, state = serving()
    early, new = state.next_tick(), port(1, subnet_number=1)
    state.port_changed(new, cast=True)
    state.fetched("a", snapshot(), early)
    agent.serve(state.view("a"))
    assert (state.view("a").needs_fetch, agent.reports) == (True, set())
    state.fetched("a", snapshot(new, subnets=2), state.next_tick())
    agent.serve(state.view("a"))
    assert agent.reports == {new.id}


def with_second_subnet_off(*ports):
    network = Network("a", (subnet(0), replace(subnet(1), dhcp=False)))
    return NetworkSnapshot(network, {each.id: each for each in ports})


@pytest.mark.parametrize("others", [(), port(1).fixed_ips], ids=["alone", "beside a served one"])
def test_an_address_without_dhcp_holds_back_its_own_port_until_a_later_fetch(others):
    agent = Agent()
    agent.sync(with_second_subnet_off())
    state, early = agent.state, agent.state.next_tick()
    new = port(1, subnet_number=1)
    new = replace(new, fixed_ips=others + new.fixed_ips)
    for each in new, new, port(2):
        state.port_changed(each, cast=True)
    for _ in range(2):
        agent.serve(state.view("a"))
        assert (state.view("a").needs_fetch, agent.reports) == (True, {port(2).id})
        state.fetched("a", with_second_subnet_off(), early)
    state.fetched("a", with_second_subnet_off(new, port(2)), state.next_tick())
    state.port_changed(replace(new, revision=2), cast=True)
    agent.serve(state.view("a"))
    assert (state.view("a").needs_fetch, agent.reports) == (False, {new.id, port(2).id})


def test_no_port_is_reported_if_the_dhcp_port_was_deleted_during_the_pass():
    dhcp_port = replace(port(9), owner=DHCP_OWNER)
    agent, state = serving(dhcp_port, port(1))
    with_our_port = state.view("a")
    state.port_deleted("a", dhcp_port.id)
    agent.serve(with_our_port)
    assert agent.reports == set()


def test_port_is_not_reported_while_its_addresses_previous_owner_is_served():
    agent, state = serving(port(1))
    heir = replace(port(2), fixed_ips=port(1).fixed_ips)
    state.port_changed(heir, cast=True)
    with_both = state.view("a")
    state.fetched("a", snapshot(heir), state.next_tick())
    agent.serve(with_both)
    assert agent.reports == set()
    agent.serve(state.view("a"))
    assert agent.reports == {heir.id}


def test_a_failed_call_about_our_port_asks_for_a_fetch_but_stops_no_report():
    agent, state = serving(port(1))
    state.request_refetch("a")
    agent.serve(state.view("a"))
    assert (state.view("a").needs_fetch, agent.reports) == (True, {port(1).id})


def test_a_network_known_only_from_a_cast_asks_for_a_sync():
    agent, state = serving()
    state.port_changed(port(1), cast=True)
    state.network_scheduled("b")
    state.network_changed("b")
    assert not agent.wants_sync
    state.port_changed(port(2, "c"), cast=True)
    assert agent.wants_sync


def test_network_that_leaves_during_a_sync_stays_gone_but_is_reconciled():
    agent = Agent()
    began = agent.state.next_tick()
    agent.state.network_left("a")
    agent.state.synced([snapshot()], began, may_remove=True)
    assert (agent.state.networks(), agent.changed) == ([], {"a"})


def test_networks_on_disk_are_removed_only_once_one_of_them_is_listed():
    agent = Agent(on_disk="ab")
    agent.sync(snapshot(network_id="c"))
    assert (agent.state.found_on_disk(), agent.state.leaving()) == (["a", "b"], [])
    agent.sync(snapshot(), snapshot(network_id="c"))
    assert (agent.state.found_on_disk(), agent.state.leaving()) == ([], ["b"])
