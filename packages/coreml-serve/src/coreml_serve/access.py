"""Who may use the server.

A web page can reach a loopback server in two ways. It can post across sites, which shows in Origin.
Or it can point its own name at 127.0.0.1, which shows in Host.
"""

import ipaddress
import re
import secrets
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import translate

from coreml_serve.errors import RequestError
from mlprogram import InputError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]*?)\.?)(?::\d*)?")
_LOCAL_ORIGIN = (
    r"https?://(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(?::\d+)?"
    r"|(?:app|file|tauri|vscode-webview|vscode-file)://.*"
)


@dataclass(frozen=True)
class Access:
    """`origins` are patterns, for those that are allowed besides the local ones."""

    api_key: str | None = None
    origins: Sequence[str] = ()

    @property
    def origin_pattern(self) -> str:
        """A regular expression for every allowed origin."""
        return "|".join([_LOCAL_ORIGIN, *map(translate, self.origins)])

    def require_safe(self, host: str, *, is_waived: bool) -> None:
        """Of the address to bind to. No name is resolved: of names, only `localhost` is safe."""
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InputError("--api-key: expected printable ASCII characters, with no space.")
        address = _address(host)
        if not (
            self.api_key or is_waived or host == "localhost" or (address and address.is_loopback)
        ):
            raise InputError(
                f"--host {host}: other machines could use this server. Give --api-key, or "
                "--no-auth to let in anyone who can reach it."
            )

    def check_source(self, headers: Mapping[str, str]) -> None:
        # A page that rebinds its name has no key, and a proxy that has one may pass on any name.
        if not self.api_key and not _is_local(headers.get("host", "")):
            message = "it is not a name of this machine. With --api-key, any name is taken."
            raise RequestError(message, "Host", 403, "forbidden")
        if (origin := headers.get("origin")) is None:
            is_allowed = headers.get("sec-fetch-site") != "cross-site"  # such as a page's image
        else:
            is_allowed = bool(re.fullmatch(self.origin_pattern, origin))
        if not is_allowed:
            message = "another site may call this server only if --allow-origin names it."
            raise RequestError(message, "Origin", 403, "forbidden")

    def check_key(self, key: str) -> None:
        if self.api_key and not secrets.compare_digest(key.encode(), self.api_key.encode()):
            message = "expected Bearer and this server's API key."
            raise RequestError(message, "Authorization", 401, "invalid_api_key")


def _is_local(host: str) -> bool:
    if not (found := _HOST.fullmatch(host.lower())):
        return False
    name = found[1] or found[2]
    if address := _address(name):
        return not address.is_global
    is_own = name in ("", "localhost", socket.gethostname().lower())
    return is_own or name.endswith((".localhost", ".local", ".internal"))


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
