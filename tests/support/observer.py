"""An InventoryObserver that keeps what a port source gives it."""

from metadata_proxy.model.inventory import Inventory


class Observer:
    def __init__(self):
        self.latest = Inventory()

    def inventory(self):
        return self.latest

    def on_sync_start(self):
        pass

    def on_change(self, inventory):
        self.latest = inventory

    def on_update(self, inventory):
        self.latest = inventory

    def on_port_event(self, network_id, port_id):
        pass
