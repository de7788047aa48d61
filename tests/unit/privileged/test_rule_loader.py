import os

from metadata_proxy.privileged.rule_loader import RuleLoader


def test_helpers_that_are_forked_from_one_master_name_their_chains_differently():
    """Otherwise the second would add its taps' rules to the chains that the first has left."""
    loader, serials = RuleLoader(), set()
    for _ in range(2):
        read_end, write_end = os.pipe()
        if not (pid := os.fork()):
            try:
                os.write(write_end, str(loader.export()["next_serial"]).encode())
            finally:
                os._exit(0)
        os.close(write_end)
        with open(read_end) as pipe:
            serials.add(int(pipe.read()))
        os.waitpid(pid, 0)
    assert len(serials) == 2
