"""Carries out docs/moving.md, and checks that a test takes its steps in the page's order."""

from tests.support import manual


class Runbook:
    """An operator who follows the page. `left` has the headings of the blocks not used yet."""

    def __init__(self, lab):
        self._shell = manual.Shell(lab.dir / "home", manual.openstack_environment(lab))
        self.left = [block.heading for block in manual.blocks() if _is_step(block)]

    def _take(self, heading):
        if heading in self.left:
            assert self.left.pop(0) == heading, "the page has another step first"

    def options(self, heading):
        """The options that the step says to set."""
        self._take(heading)
        return manual.options(heading)

    def follow(self, heading, **variables):
        """Run the step's commands, and return the words that they print."""
        self._take(heading)
        return self._shell.follow(heading, **variables).split()


def _is_step(block):
    return block.page == "moving" and block.language != "text"
