"""Request parsing: the result never depends on how the bytes were cut, and nothing crashes it."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.http.parsing import MAX_BODY, MAX_HEAD, HttpRequest, RequestError, RequestParser

NAMES = st.from_regex(r"X-[A-Za-z0-9_-]{1,8}", fullmatch=True)
VALUES = st.from_regex(r"([\x21-\x7e\xa1-\xff]+( [\x21-\x7e]+)?)?", fullmatch=True)
TARGETS = st.from_regex(r"/[A-Za-z0-9%/._~?&=-]{0,40}", fullmatch=True)
CHUNKED = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
CUTS = st.lists(st.integers(0, 400), max_size=8)


def parse(data, cuts=()):
    """The HttpRequest, the status of a RequestError, or None if the request is incomplete."""
    parser, edges = RequestParser(), [0, *sorted(cuts), len(data)]
    try:
        for start, end in itertools.pairwise(edges):
            if data[start:end] and (request := parser.feed(data[start:end])):
                return request
    except RequestError as refusal:
        return refusal.status
    return None


@st.composite
def requests(draw):
    """The bytes of a valid request, and what they mean."""
    target, fields = draw(TARGETS), draw(st.lists(st.tuples(NAMES, VALUES), max_size=6))
    pieces = draw(st.lists(st.binary(min_size=1, max_size=30), max_size=3))
    body = b"".join(pieces)
    if draw(st.booleans()):
        fields.append(("Content-Length", str(len(body))))
        wire = body
    else:
        fields.append(("Transfer-Encoding", "chunked"))
        wire = b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces)
        wire += b"0\r\nX-Forwarded-For: 10.0.0.66\r\n\r\n"
    head = "".join([f"POST {target} HTTP/1.1\r\n", *(f"{n}: {v}\r\n" for n, v in fields), "\r\n"])
    headers = {
        name.lower(): ",".join(v for n, v in fields if n.lower() == name.lower())
        for name, _ in fields
        if "_" not in name
    }
    return head.encode("latin-1") + wire, HttpRequest("POST", target, headers, body)


@given(requests(), CUTS, st.binary(max_size=30))
def test_a_valid_request_means_the_same_however_it_is_cut(case, cuts, following):
    data, meaning = case
    assert parse(data + following, cuts) == meaning


@given(requests(), st.data())
def test_no_prefix_of_a_request_is_a_request(case, data):
    wire = case[0]
    assert parse(wire[: data.draw(st.integers(0, len(wire) - 1))]) is None


@given(requests(), st.data(), CUTS)
def test_a_damaged_request_is_refused_or_harmless(case, data, cuts):
    wire = bytearray(case[0])
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(wire) - 1))
        wire[at : at + data.draw(st.integers(0, 1))] = data.draw(st.binary(max_size=2))
    outcome = parse(bytes(wire), cuts)
    if isinstance(outcome, HttpRequest):
        assert outcome == parse(bytes(wire))
        assert outcome.target.isprintable()
        assert " " not in outcome.target
        assert not set("".join(outcome.headers.values())) & set("\r\n\0")
    else:
        assert outcome in (None, 400, 413)


@pytest.mark.parametrize("cuts", [(), (1,), (MAX_HEAD - 1,), (MAX_HEAD,)])
def test_the_limits_are_exact(cuts):
    def head(size):
        start = b"GET / HTTP/1.1\r\nA: "
        return start + b"a" * (size - len(start) - 4) + b"\r\n\r\n"

    def post(size):
        return b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (size, b"a" * size)

    assert isinstance(parse(head(MAX_HEAD), cuts), HttpRequest)
    assert parse(head(MAX_HEAD + 1), cuts) == 431
    assert len(parse(post(MAX_BODY), cuts).body) == MAX_BODY
    assert parse(post(MAX_BODY + 1), cuts) == 413


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"GET /\r\n\r\n", 400),
        (b"GET /\r\n", 400),
        (b"GET / RTSP/1.0\r\n\r\n", 400),
        (b"GET other HTTP/1.1\r\n\r\n", 400),
        (b"CONNECT other:80 HTTP/1.1\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\n A: b\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nA: b\rX-Forwarded-For: c\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\n: b\r\n\r\n", 400),
        (b"\n" * MAX_HEAD, 431),
        (b"GET / HTTP/1.1\r\nA: b\r\n" + b" c\r\n" * 200 + b"\r\n", 431),
        (b"POST / HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nContent-Length: 1, 2\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\nContent-Length: " + b"9" * 5000 + b"\r\n\r\n", 413),
        (CHUNKED + b"1\r\nab\r\n", 400),
        (CHUNKED + b"-1\r\n", 400),
        (CHUNKED + b"f" * 5000 + b"\r\n", 413),
        (CHUNKED + b"1\na\n" * 1025, 413),
        (CHUNKED + b"0\r\nA: " + b"a" * 600_000, 413),
    ],
    ids=range(18),
)
def test_invalid_request_gets_its_error_status(data, status):
    assert parse(data) == status


@pytest.mark.parametrize(
    "data",
    [
        b"POST /a HTTP/1.0\nA: b c\nContent-Length: 2\n\nhi",
        b"\r\n\npost \t/a  HTTP/2.0\r\nA:b\r\n\tc \r\nContent-Length: 02, 2\r\n\nhi",
        b"POST /a HTTP/1.1\nA: b c\nContent-Length: 9\nTransfer-Encoding: Chunked\n\n"
        b"1 ;x=y z\nh\n001\r\ni\n0\nA: d\n\n",
    ],
)
def test_lenient_syntax_parses_the_same_wherever_it_is_split(data):
    for cuts in [range(len(data)), *([at] for at in range(len(data)))]:
        request = parse(data, cuts)
        meaning = request.method, request.target, request.headers["a"], request.body
        assert meaning == ("POST", "/a", "b c", b"hi")


def test_only_the_path_of_an_absolute_target_counts():
    assert parse(b"GET http://169.254.169.254/a?b HTTP/1.1\r\n\r\n").target == "/a?b"


def test_upgrade_header_is_ignored():
    request = parse(b"GET /a HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n")
    assert request.target == "/a"
