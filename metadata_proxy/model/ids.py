"""Check the ids that Neutron gives, before they become parts of paths, commands or headers."""

from metadata_proxy.model.constants import UUID


def is_id(text: str) -> bool:
    return bool(UUID.fullmatch(text))


def checked_id(text: str) -> str:
    """Ids become parts of paths, device names and commands."""
    if not is_id(text):
        raise ValueError(f"{text!r} is not a UUID")
    return text
