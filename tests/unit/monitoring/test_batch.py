"""Events that are recorded in batches."""

from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.batch import EventBatch


def test_an_event_that_comes_during_a_flush_is_in_the_next_one():
    recorded = []
    batch = EventBatch(lambda events: (recorded.append(events), batch.events.append("late")))
    batch.events += ["a", "b"]
    batch.flush()
    batch.flush()
    assert recorded == [["a", "b"], ["late"]]


def test_a_histogram_counts_a_batch_as_it_counts_single_numbers():
    histogram, numbers = metrics.DNS_SECONDS, [60, 0.001, 0, 0.0011, 10, 0.3]

    def added_by(action):
        before = dict(histogram.buckets())
        action()
        return {bound: count - before[bound] for bound, count in histogram.buckets()}

    singly = added_by(lambda: list(map(histogram.observe, numbers)))
    assert added_by(lambda: histogram.observe_all(numbers)) == singly
    assert (singly["0.001"], singly["+Inf"]) == (2, 6)
