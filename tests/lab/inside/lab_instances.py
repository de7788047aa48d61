"""Writes the rows that booting the guests on stdin would have; the lab has no hypervisor."""

import json
import sys
import uuid

from nova import config, context, objects
from nova.network import model


def network_info(guest):
    subnet = model.Subnet(cidr=guest["cidr"], ips=[model.FixedIP(address=guest["ip"])])
    network = model.Network(id=guest["network_id"], label="lab", subnets=[subnet])
    vif = model.VIF(id=guest["port_id"], address=guest["mac"], type="bridge", network=network)
    return model.NetworkInfo([vif])


def create(admin, cell, guest):
    owner = {"project_id": guest["project_id"], "user_id": "lab"}
    sizes = {"memory_mb": 512, "vcpus": 1, "root_gb": 1, "ephemeral_gb": 0, "swap": 0}
    key = objects.KeyPair(name="lab", type="ssh", public_key=guest["public_key"])
    objects.Instance(
        admin,
        uuid=guest["instance_id"],
        hostname=guest["hostname"],
        display_name=guest["hostname"],
        host=guest["host"],
        vm_state="active",
        launch_index=0,
        availability_zone="nova",
        reservation_id="r-lab",
        image_ref=str(uuid.UUID(int=1)),
        root_device_name="/dev/vda",
        flavor=objects.Flavor(id=1, flavorid="1", name="lab.tiny", extra_specs={}, **sizes),
        key_name=key.name,
        key_data=key.public_key,
        keypairs=objects.KeyPairList(objects=[key]),
        user_data=guest["user_data"],
        info_cache=objects.InstanceInfoCache(network_info=network_info(guest)),
        **owner,
    ).create()
    objects.InstanceMapping(
        admin, instance_uuid=guest["instance_id"], cell_mapping=cell, **owner
    ).create()


def main(nova_conf):
    objects.register_all()
    config.parse_args([], default_config_files=[nova_conf])
    admin = context.get_admin_context()
    cell = next(cell for cell in objects.CellMappingList.get_all(admin) if not cell.is_cell0())
    for guest in json.load(sys.stdin):
        create(admin, cell, guest)


if __name__ == "__main__":
    main(sys.argv[1])
