"""Everything that needs root. It runs in oslo.privsep's helper, one for each DHCP worker.

Entry points take and return only plain values. Keep the imports light: under sudo, the helper
loads them afresh.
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
