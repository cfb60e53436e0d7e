"""The host's own time zone, as far as an idle tick needs to know it."""

import zlib


def host_zone() -> str:
    """Changes when the host's time zone does."""
    try:
        with open("/etc/localtime", "rb") as file:
            return str(zlib.crc32(file.read()))
    except FileNotFoundError:
        return "UTC"
