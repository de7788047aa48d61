"""Read the secret shared with Nova from its option, a file or a systemd credential.

A secret from a file is never stored in oslo.config, so nothing that prints options can show it.
"""

import codecs
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from oslo_config import cfg

from metadata_proxy.config.files import ConfigError

OPTION = "metadata_proxy_shared_secret"
FILE_OPTION, CREDENTIAL_OPTION = f"{OPTION}_file", f"{OPTION}_credential"
# The words by which `check` recognises a credential that only the agent's unit can see.
OUTSIDE_UNIT = "is available only in a systemd unit with LoadCredential="

_MAX_BYTES = 4096
_VARIABLE = "CREDENTIALS_DIRECTORY"
_UNITS = (
    *("metadata-proxy", "neutron-metadata-agent", "metadata-proxy-dhcp"),
    *("metadata-proxy-ovn", "neutron-ovn-metadata-agent"),
)


@dataclass(frozen=True)
class SecretFile:
    """Where the secret is stored. `path` is None for a credential outside its unit."""

    kind: Literal["secret file", "credential"]
    option: str
    name: str
    path: Path | None

    def is_safe_to_show(self) -> bool:
        """A credential that does not exist may be the secret itself, set by mistake."""
        return self.kind == "secret file" or bool(self.path and os.path.lexists(self.path))


def read(conf: cfg.ConfigOpts) -> str:
    """The shared secret, read anew on each call. Raises ConfigError."""
    if not (source := locate(conf)):
        return str(conf[OPTION])
    if not source.path:
        raise ConfigError(f"{source.option} {OUTSIDE_UNIT}ID:PATH")
    place = source.path if source.is_safe_to_show() else f"in ${_VARIABLE}"
    try:
        return parse(_content(source.path))
    except OSError as error:
        raise ConfigError(f"cannot read {source.option} {place}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{source.option} {place} {error}") from None


def locate(conf: cfg.ConfigOpts) -> SecretFile | None:
    """The file or credential that the options name, if any. Raises ConfigError."""
    if len(used := [name for name in (OPTION, FILE_OPTION, CREDENTIAL_OPTION) if conf[name]]) > 1:
        raise ConfigError(f"{' and '.join(used)} each set the shared secret; keep only one")
    # These messages do not quote the value, which may be the secret itself, set by mistake.
    if name := conf[FILE_OPTION]:
        if not os.path.isabs(name):
            raise ConfigError(f"{FILE_OPTION} must be an absolute path")
        return SecretFile("secret file", FILE_OPTION, name, Path(name))
    if name := conf[CREDENTIAL_OPTION]:
        if "/" in name or ":" in name:
            raise ConfigError(f"{CREDENTIAL_OPTION} must be only the ID of LoadCredential=ID:PATH")
        folder = os.environ.get(_VARIABLE)
        return SecretFile(
            "credential", CREDENTIAL_OPTION, name, Path(folder, name) if folder else None
        )
    return None


def parse(content: bytes) -> str:
    """The secret in a file's content. Raises ValueError, whose text completes "the file ..."."""
    if len(content) > _MAX_BYTES:
        raise ValueError(f"is larger than {_MAX_BYTES} bytes; it must hold only the secret")
    if b"\0" in content or content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("is UTF-16 or binary; save it as UTF-8")
    try:
        secret = content.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 text; save it as UTF-8") from None
    if not secret:
        raise ValueError("is empty; write the secret in it")
    if len(secret.splitlines()) > 1:
        raise ValueError("has several lines; it must hold only the secret")
    if secret.lower().startswith(OPTION):
        raise ValueError("starts with the option's name; it must hold only the secret")
    if not "".join(secret.split()).isprintable():
        raise ValueError("holds an invisible character; type the secret again")
    return secret


def _content(path: Path) -> bytes:
    # Without O_NONBLOCK, opening a FIFO would freeze the master.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise ValueError("is not a regular file")
        return file.read(_MAX_BYTES + 1)


def use_running_units_credentials(root: Path = Path("/run/credentials")) -> None:
    """Let a command that runs outside the agent's unit read the credentials of that unit."""
    for unit in _UNITS:
        try:
            if os.listdir(folder := root / f"{unit}.service"):
                os.environ.setdefault(_VARIABLE, str(folder))
        except OSError:
            continue  # The unit is stopped, has no credentials or belongs to another user.
