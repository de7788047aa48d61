"""TLS to Nova: server certificates and the agent's client certificate."""

import random
import ssl

import pytest
import trustme

from tests.support import wait
from tests.support.deployment import USER_DATA, assert_try_again

CA, OTHER_CA = trustme.CA(), trustme.CA()


def serve_tls(site, ca=CA, name="127.0.0.1", client_ca=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    ca.issue_cert(name).configure_cert(context)
    if client_ca:
        client_ca.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
    site.nova.tls = context
    site.nova.drop_connections()


@pytest.fixture
def options(site):
    CA.cert_pem.write_to_path(site.folder / "ca.pem")
    return {
        "nova_metadata_protocol": "https",
        "auth_ca_cert": site.folder / "ca.pem",
        "metadata_request_deadline": 2,
    }


def test_only_the_right_ca_and_name_are_trusted(site, options):
    serve_tls(site)
    site.start(**options)
    site.boot().wait_served()
    for refused in ({"ca": OTHER_CA}, {"name": "nova.example"}, {"client_ca": CA}):
        serve_tls(site, **refused)
        vm = site.boot()
        assert_try_again(vm.fetch())
        assert not site.nova.requests_of(vm.instance)
    wait.until(lambda: "certificate verify failed" in site.agent.output)


def test_client_certificate_is_presented_to_nova(site, options):
    client = OTHER_CA.issue_cert("agent.example")
    client.cert_chain_pems[0].write_to_path(site.folder / "client.pem")
    client.private_key_pem.write_to_path(site.folder / "client.key")
    serve_tls(site, client_ca=OTHER_CA)
    site.start(
        nova_client_cert=site.folder / "client.pem",
        nova_client_priv_key=site.folder / "client.key",
        **options,
    )
    site.boot().wait_served()


def test_insecure_overrides_the_ca(site, options):
    serve_tls(site, OTHER_CA, "nova.example")
    site.start(nova_metadata_insecure=True, **options)
    site.boot().wait_served()


def test_bodies_of_many_tls_records_pass_both_ways(site, options):
    serve_tls(site)
    site.start(**options | {"metadata_request_deadline": 60})
    vm = site.boot(user_data=(data := random.Random(1).randbytes(2**21)))
    assert [vm.fetch(USER_DATA).body == data for _ in range(2)] == [True] * 2
    assert vm.fetch(method="POST", body=data[: 2**16]).status == 200
    assert site.nova.requests_of(vm.instance)[-1].body == data[: 2**16]
