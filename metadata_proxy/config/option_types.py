"""Types of option values that oslo.config lacks."""

from oslo_config import types


class HostList(types.HostAddress):
    """Hosts separated by commas. The value stays a string, so that $ can still refer to it."""

    def __call__(self, value: object) -> str:
        text, check = str(value), super().__call__
        # A pasted URL is reported whole, since only then can its password be masked.
        listed = [text] if "://" in text else [each.strip() for each in text.split(",")]
        if not (hosts := [check(each) for each in listed if each]):
            raise ValueError("it names no host; give it one, or remove the line for its default")
        return ",".join(dict.fromkeys(hosts))
