"""A southbound database behind TLS and OVN's access rules, as the charms deploy it."""

import shutil

import trustme

from tests.support.ovn_deployment import CHASSIS
from tests.support.ovsdb_wiretap import Wiretap

_PORT = 6642


class TlsSouthbound:
    def __init__(self, site):
        self._site, self._authority = site, trustme.CA()
        self.ca_cert = site.folder / "ca.pem"
        self._authority.cert_pem.write_to_path(self.ca_cert)
        own = self.issue("server")
        site.central.sbctl("set-ssl", own, own, self.ca_cert)
        site.central.sbctl("set-connection", "role=ovn-controller", f"pssl:{_PORT}:127.0.0.1")
        self.wiretap = site.enter_context(Wiretap(site, tcp=True, server_port=_PORT))

    def issue(self, name, file=None):
        """Write a key and its certificate, which only their owner, another user, can read."""
        path = self._site.folder / f"{file or name}.pem"
        issued = self._authority.issue_cert("unrelated.test", common_name=name)
        issued.private_key_and_cert_chain_pem.write_to_path(path)
        shutil.chown(path, "nobody")
        path.chmod(0o600)
        return path

    def options(self, host="127.0.0.1", name=CHASSIS):
        own = self.issue(name, "agent")
        return {
            "ovn.ovn_sb_connection": f"ssl:{host}:{self.wiretap.port}",
            "ovn.ovn_sb_private_key": own,
            "ovn.ovn_sb_certificate": own,
            "ovn.ovn_sb_ca_cert": self.ca_cert,
        }
