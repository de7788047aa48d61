"""Record the peak memory of every run of nft."""

import shutil

PACKAGES = ("time",)


class NftMemory:
    """Puts a wrapper for nft into `folder`. It measures each run while `folder` is first in PATH.

    GNU time measures it, because a child of Python would count its parent's memory as its own.
    """

    def __init__(self, folder):
        self._log, wrapper = folder / "nft-peaks", folder / "nft"
        real = shutil.which("nft", path="/usr/sbin:/sbin")
        wrapper.write_text(f'#!/bin/sh\nexec /usr/bin/time -qa -o {self._log} -f %M {real} "$@"\n')
        wrapper.chmod(0o755)

    def peak_mib(self):
        return max(map(int, self._log.read_text().split())) / 1024
