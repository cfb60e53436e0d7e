"""Reads the URL of a database server. No message from here may hold a part of the password."""

import os
import re
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from urllib.parse import parse_qsl, unquote, urlsplit

from tsbridge.db.backend import mariadb_tls
from tsbridge.db.backend.dialects import BUSY_WAIT, MariaDb, Postgres
from tsbridge.db.backend.mariadb_tls import TlsOption
from tsbridge.errors import InvalidInput, Unavailable

MALFORMED = (
    "the database URL must read postgresql://USER:PASSWORD@HOST/NAME, mariadb://... or sqlite:////ABSOLUTE/PATH;"
    " percent-encode any / ? # or @ in the password"
)


def server_at(url: str, variables: Mapping[str, str] | None = None) -> Postgres | MariaDb:
    """`variables` are those that `init` saved."""
    scheme, _, rest = url.partition("://")
    kind = scheme.partition("+")[0]  # SQLAlchemy's URLs name a driver there
    if "@" in rest.partition("/")[2].partition("?")[0]:  # a slash in the password has cut it in two
        raise InvalidInput(MALFORMED)
    if kind in ("postgres", "postgresql"):
        _need_driver("psycopg", "postgresql")
        return _postgres(rest, variables or {})
    if kind in ("mariadb", "mysql"):
        _need_driver("pymysql", "mariadb")
        return _mariadb(rest)
    raise InvalidInput(MALFORMED)


def _need_driver(module: str, extra: str) -> None:
    if not find_spec(module):
        raise Unavailable(f"the database driver is missing; install tsbridge with the extra [{extra}]")


def without_password(message: str, url: str) -> str:
    in_login = re.findall(r"://[^:/]*:([^/]+)@", url)
    in_options = re.findall(r"[?&]\w*password=([^&]+)", url)
    for password in in_login + in_options:
        message = message.replace(password, "***").replace(unquote(password), "***")
    return message


def _unknown_option(name: str, system: str) -> InvalidInput:
    if not re.fullmatch(r"[\w.-]{1,64}", name):
        return InvalidInput(MALFORMED)
    return InvalidInput(f"the database URL has the option `{name}`, which tsbridge cannot pass to {system}; remove it")


def _postgres(rest: str, variables: Mapping[str, str]) -> Postgres:
    from psycopg import ProgrammingError
    from psycopg.conninfo import conninfo_to_dict

    try:
        given: Mapping[str, object] = conninfo_to_dict(f"postgresql://{_with_encoded_login(rest)}")
    except (ProgrammingError, UnicodeError) as error:
        if unknown := re.search(r'invalid URI query parameter: "(.*)"', str(error)):
            raise _unknown_option(unknown[1], "libpq") from None
        raise InvalidInput(MALFORMED) from None
    if not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
        raise InvalidInput(MALFORMED)
    given = _with_saved_options(given, variables)
    defaults: dict[str, object] = {"tcp_user_timeout": BUSY_WAIT * 1000, "keepalives_idle": 10}
    if "PGCONNECT_TIMEOUT" not in os.environ:
        defaults["connect_timeout"] = 10
    if "," in str(given.get("host", "")):  # libpq would settle for the first that answers, which may be a standby
        defaults["target_session_attrs"] = "read-write"
    return Postgres({**defaults, **given, "client_encoding": "utf8"})


def _with_saved_options(given: Mapping[str, object], variables: Mapping[str, str]) -> dict[str, object]:
    """A caller must reach the same database as the tick, though it lacks the PG variables or has them for another."""
    from psycopg.pq import Conninfo

    keywords = {option.envvar.decode(): option.keyword.decode() for option in Conninfo.get_defaults() if option.envvar}
    saved = {keywords[name]: value for name, value in variables.items() if name in keywords}
    if service := given.get("service") or saved.get("service"):  # as options, the others would outrank its file
        return {**given, "service": service}
    return {**saved, **given}


def _with_encoded_login(rest: str) -> str:
    """libpq would take the part of a password after an @ for a host, and refuses a % that begins no code."""
    authority, slash, path = rest.partition("/")
    login, at, hosts = authority.rpartition("@")
    login = re.sub(r"%(?![0-9a-fA-F]{2})", "%25", login).replace("@", "%40")
    return login + at + hosts + slash + path


def _positive(text: str) -> int:
    if not 0 < int(text) < 1 << 24:
        raise ValueError(text)
    return int(text)


# Each client has its own spelling, such as ssl-mode, ssl_mode and sslMode, so these have no case and no separators.
MARIADB_OPTIONS: dict[str, tuple[str, Callable[[str], object]]] = {
    "user": ("user", str),
    "password": ("password", str),
    "host": ("host", str),
    "port": ("port", _positive),
    "socket": ("unix_socket", str),
    "unixsocket": ("unix_socket", str),
    "bindaddress": ("bind_address", str),
    "programname": ("program_name", str),
    "readdefaultfile": ("read_default_file", str),
    "readdefaultgroup": ("read_default_group", str),
    "connecttimeout": ("connect_timeout", _positive),
    "readtimeout": ("read_timeout", _positive),
    "writetimeout": ("write_timeout", _positive),
    "maxallowedpacket": ("max_allowed_packet", int),
}
# tsbridge always speaks utf8mb4, stores no dates and reconnects by itself.
MARIADB_NEEDLESS = {"charset", "characterencoding", "collation", "useunicode", "servertimezone", "reconnect"}


def _mariadb(rest: str) -> MariaDb:
    try:
        parts = urlsplit(f"//{rest}")
        port = parts.port
    except ValueError:
        raise InvalidInput(MALFORMED) from None
    name = unquote(parts.path[1:])
    if not name or parts.fragment:
        raise InvalidInput(MALFORMED)
    login = {"user": parts.username, "password": parts.password, "host": parts.hostname}
    parameters: dict[str, object] = {"connect_timeout": 10, "read_timeout": 60, "port": port or 3306}
    parameters |= {key: unquote(value) for key, value in login.items() if value}
    options = _mariadb_options(parts.query)
    tls = {plain: option for plain, option in options.items() if plain in mariadb_tls.NAMES}
    parameters |= dict(_parameter(plain, option) for plain, option in options.items() if plain not in tls)
    if isinstance(password := parameters.get("password"), str):  # the driver would encode it as Latin-1
        parameters["password"] = os.fsencode(password)
    path, group = parameters.get("read_default_file"), parameters.get("read_default_group")
    for_tls = mariadb_tls.parameters_for(tls)
    if path or group:
        mariadb_tls.check_option_file(str(path or "/etc/my.cnf"), str(group or "client"), url_sets_tls=bool(tls))
    return MariaDb(name, parameters | for_tls)


def _mariadb_options(query: str) -> dict[str, TlsOption]:
    options: dict[str, TlsOption] = {}
    for written, value in parse_qsl(query, keep_blank_values=True):
        plain = re.sub("[-_]", "", written.lower())
        if plain in MARIADB_NEEDLESS:
            continue
        if "\0" in value:
            raise InvalidInput(MALFORMED)
        if plain not in MARIADB_OPTIONS and plain not in mariadb_tls.NAMES:
            raise _unknown_option(written, "MariaDB's driver")
        if options.setdefault(plain, TlsOption(written, value)).value != value:
            raise InvalidInput(f"the option `{written}` has two values in the database URL; remove one")
    return options


def _parameter(plain: str, option: TlsOption) -> tuple[str, object]:
    name, read = MARIADB_OPTIONS[plain]
    try:
        return name, read(option.value)
    except ValueError:
        raise mariadb_tls.bad_value(option) from None
