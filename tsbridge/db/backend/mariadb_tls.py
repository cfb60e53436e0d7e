"""Turns the TLS options of a MariaDB URL into what the driver takes.

Each option allows a range of levels. The connection has the lowest level that all of them allow.
"""

import os
from collections.abc import Mapping
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from tsbridge.errors import InvalidInput, Unavailable

if TYPE_CHECKING:
    from ssl import SSLContext


class Level(IntEnum):
    DISABLED = 0
    PREFERRED = 1
    REQUIRED = 2
    VERIFY_CA = 3
    VERIFY_IDENTITY = 4


class Allowed(NamedTuple):
    least: Level = Level.DISABLED
    most: Level = Level.VERIFY_IDENTITY


def _switch(on: Allowed, off: Allowed) -> dict[str, Allowed]:
    return dict.fromkeys(("true", "1", "yes"), on) | dict.fromkeys(("false", "0", "no"), off)


NONE = Allowed(most=Level.DISABLED)
MODES = {
    **_switch(on=Allowed(Level.REQUIRED), off=NONE),
    **dict.fromkeys(("disabled", "disable"), NONE),
    **dict.fromkeys(("preferred", "prefer"), Allowed(Level.PREFERRED)),
    **dict.fromkeys(("required", "require"), Allowed(Level.REQUIRED)),
    "accept_invalid_certs": Allowed(Level.REQUIRED, most=Level.REQUIRED),
    "verify_ca": Allowed(Level.VERIFY_CA),
    **dict.fromkeys(("verify_identity", "verify_full", "strict"), Allowed(Level.VERIFY_IDENTITY)),
}
# The names have no case and no separators.
CHOICES = {
    **dict.fromkeys(("ssl", "sslmode", "sslaccept", "usessl"), MODES),
    "ssldisabled": _switch(on=NONE, off=Allowed(Level.PREFERRED)),
    "sslverifycert": _switch(on=Allowed(Level.VERIFY_CA), off=Allowed(most=Level.REQUIRED)),
    "sslverifyidentity": _switch(on=Allowed(Level.VERIFY_IDENTITY), off=Allowed(most=Level.VERIFY_CA)),
}
CREDENTIALS = {
    "sslca": Allowed(Level.VERIFY_CA),
    **dict.fromkeys(("sslcert", "sslkey", "sslkeypassword"), Allowed(Level.REQUIRED)),
}
NAMES = CHOICES.keys() | CREDENTIALS.keys()
READ_BY_DRIVER = {"ssl-ca", "ssl-capath", "ssl-cert", "ssl-key", "ssl-password", "ssl-cipher"}  # in an option file


class TlsOption(NamedTuple):
    written: str
    value: str


def parameters_for(options: Mapping[str, TlsOption]) -> dict[str, object]:
    level = _level(options)
    if level == Level.DISABLED:
        return {"ssl_disabled": True}
    if level == Level.PREFERRED:
        return {}
    return {"ssl": _context(level, options)}


def _level(options: Mapping[str, TlsOption]) -> Level:
    allowed = {option.written: _allowed_by(name, option) for name, option in options.items()}
    for strict, its in allowed.items():
        for lax, others in allowed.items():
            if its.least > others.most:
                raise InvalidInput(f"the options `{strict}` and `{lax}` in the database URL contradict each other")
    if NONE in allowed.values():
        return Level.DISABLED
    return max([Level.PREFERRED, *(each.least for each in allowed.values())])


def _allowed_by(name: str, option: TlsOption) -> Allowed:
    allowed = CREDENTIALS.get(name) or CHOICES[name].get(option.value.lower().replace("-", "_"))
    if allowed is None:
        raise bad_value(option)
    return allowed


def bad_value(option: TlsOption) -> InvalidInput:
    return InvalidInput(f"the option `{option.written}` in the database URL has a value that it cannot take")


def _context(level: Level, options: Mapping[str, TlsOption]) -> "SSLContext":
    """The driver has no levels, and what it makes of its own options differs between its releases."""
    import ssl

    for name, option in options.items():
        if name in ("sslca", "sslcert", "sslkey") and not os.access(option.value, os.R_OK):
            raise Unavailable(f"the file that `{option.written}` names in the database URL cannot be read")
        if name in ("sslkey", "sslkeypassword") and "sslcert" not in options:
            raise InvalidInput(f"the option `{option.written}` in the database URL needs `ssl-cert` too")
    given = {name: option.value for name, option in options.items()}
    try:
        if level >= Level.VERIFY_CA:
            context = ssl.create_default_context(cafile=given.get("sslca"))
        else:  # loading the system's authorities would only slow every command
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if "sslcert" in given:
            context.load_cert_chain(given["sslcert"], given.get("sslkey"), given.get("sslkeypassword", ""))
    except (OSError, ValueError) as error:
        raise Unavailable(f"a certificate or key that the database URL names cannot be used: {error}") from None
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the certificates that MySQL makes for itself would fail it
    context.check_hostname = level == Level.VERIFY_IDENTITY
    context.verify_mode = ssl.CERT_REQUIRED if level >= Level.VERIFY_CA else ssl.CERT_NONE
    return context


def check_option_file(path: str, group: str, url_sets_tls: bool) -> None:
    """The driver would pass over a file that is missing, most TLS options in one, and all if the URL has its own."""
    import configparser

    from pymysql.optionfile import Parser  # type: ignore[import-untyped]

    parser = Parser()
    try:
        parser.read(os.path.expanduser(path))
        names = [name for name in parser.options(group) if "ssl" in name or "tls" in name]
    except (configparser.Error, UnicodeError):  # its words may quote a password
        raise Unavailable(f"the option file {path} cannot be read, or has no group [{group}]") from None
    for name in names:
        if url_sets_tls or name not in READ_BY_DRIVER:
            raise InvalidInput(f"`{name}` in {path} would have no effect; give all TLS options in the database URL")
