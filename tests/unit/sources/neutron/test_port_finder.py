from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.model.port_source import PortQuery
from metadata_proxy.sources.neutron import port_finder

QUERIES = st.builds(
    PortQuery,
    st.frozensets(st.integers(0, 600).map(str), min_size=1, max_size=40),
    st.integers(0, 60).map(str),
)


@given(st.lists(QUERIES, min_size=1, max_size=64))
def test_a_batch_cannot_match_too_many_ports(queries):
    taken = queries[: port_finder.batch_size(queries)]
    networks = frozenset().union(*(query.network_ids for query in taken))
    assert taken
    assert len(networks) * len({query.address for query in taken}) <= port_finder.MAX_COMBINATIONS
