from metadata_proxy.protocols.metadata.rate_limit import MAX_CLIENTS, RateLimit, RateLimiter


def admitted(limiter, now, tries, address="10.0.0.5"):
    return sum(limiter.admits(address, now) for _ in range(tries))


def test_the_last_window_counts_less_and_less():
    for now, expected in (9, 0), (10, 0), (15, 5), (19.5, 10), (25, 10):
        limiter = RateLimiter(RateLimit(4, (10, 10), (1, 100)))
        assert admitted(limiter, 0, 10) == 10
        assert admitted(limiter, now, 20) == expected


def test_refused_requests_count_and_a_quiet_client_starts_afresh():
    limiter = RateLimiter(RateLimit(4, (10, 10), (1, 100)))
    assert [admitted(limiter, now, 40) for now in (0, 15, 59, 68)] == [10, 0, 10, 0]


def test_the_burst_window_limits_too():
    limiter = RateLimiter(RateLimit(4, (100, 7), (1, 2)))
    assert [admitted(limiter, now, 3) for now in (0, 10, 20, 30)] == [2, 2, 1, 0]


def test_a_limit_for_ipv4_spares_ipv6_but_not_the_reverse():
    for version, expected in (4, [1, 3]), (6, [1, 1]):
        limiter = RateLimiter(RateLimit(version, (10, 1), (10, 1)))
        assert [admitted(limiter, 0, 3, each) for each in ("10.0.0.5", "fe80::5")] == expected


def test_the_client_that_was_quiet_for_longest_is_forgotten():
    limiter = RateLimiter(RateLimit(6, (10, 1), (10, 1)))
    assert all(limiter.admits(f"fe80::{number:x}", 0) for number in range(MAX_CLIENTS + 1))
    assert [limiter.admits(each, 0) for each in ("fe80::1", "fe80::0")] == [False, True]
