"""Identifies the host's time zone cheaply, so that an idle tick can notice when it changes."""

import zlib


def host_zone() -> str:
    """Changes when the host's time zone does."""
    try:
        with open("/etc/localtime", "rb") as file:
            return str(zlib.crc32(file.read()))
    except FileNotFoundError:
        return "UTC"
