"""Everything that needs root. It runs in oslo.privsep's helper, one for each DHCP or OVN worker.

`helper` starts that process. The entry points of host mode are in `service_namespace` and `pins`,
to which OVN adds `localports` and `stock_connections`. Those of dnsmasq mode are in
`interface_config` and `daemons`. They take and return only plain values. This package may import
`monitoring` and the layers below it, but keep the imports light: under sudo, the helper loads them
again at each start.
"""

from oslo_privsep import capabilities, priv_context

CONTEXT = priv_context.PrivContext(
    __name__,
    cfg_section="privsep_metadata_proxy",
    pypath=f"{__name__}.CONTEXT",
    capabilities=[
        getattr(capabilities, f"CAP_{name}")
        for name in (
            "DAC_OVERRIDE",
            "KILL",
            "NET_ADMIN",
            "NET_BIND_SERVICE",
            "NET_RAW",
            "SYS_ADMIN",
            "SYS_PTRACE",
        )
    ],
)
