"""Reads the URL of a database server. No message from here may hold a part of the password."""

import os
import re
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from urllib.parse import parse_qsl, unquote, urlsplit

from tsbridge.db.dialects import BUSY_WAIT, MariaDb, Postgres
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


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "1", "yes", "false", "0", "no"):
        raise ValueError(text)
    return text.lower() in ("true", "1", "yes")


def _positive(text: str) -> int:
    if not 0 < int(text) < 1 << 24:
        raise ValueError(text)
    return int(text)


def _tls_mode(text: str) -> str:
    return TLS_MODES[text.lower().replace("-", "_")]


TLS_MODES = {
    **dict.fromkeys(("disabled", "disable", "false", "0"), "disabled"),
    **dict.fromkeys(("preferred", "prefer"), "preferred"),
    **dict.fromkeys(("required", "require", "true", "1", "accept_invalid_certs"), "required"),
    **dict.fromkeys(("verify_ca",), "verify_ca"),
    **dict.fromkeys(("verify_identity", "verify_full", "strict"), "verify_identity"),
}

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
    "ssl": ("tls", _tls_mode),
    "sslmode": ("tls", _tls_mode),
    "sslaccept": ("tls", _tls_mode),
    "usessl": ("tls", _tls_mode),
    "sslca": ("ssl_ca", str),
    "sslcert": ("ssl_cert", str),
    "sslkey": ("ssl_key", str),
    "sslkeypassword": ("ssl_key_password", str),
    "ssldisabled": ("ssl_disabled", _switch),
    "sslverifycert": ("ssl_verify_cert", _switch),
    "sslverifyidentity": ("ssl_verify_identity", _switch),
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
    parameters |= _mariadb_options(parts.query)
    if isinstance(password := parameters.get("password"), str):  # the driver would encode it as Latin-1
        parameters["password"] = os.fsencode(password)
    return MariaDb(name, _with_tls(parameters))


def _mariadb_options(query: str) -> dict[str, object]:
    options = {}
    for written, value in parse_qsl(query, keep_blank_values=True):
        plain = re.sub("[-_]", "", written.lower())
        if plain in MARIADB_NEEDLESS:
            continue
        if "\0" in value:
            raise InvalidInput(MALFORMED)
        if plain not in MARIADB_OPTIONS:
            raise _unknown_option(written, "MariaDB's driver")
        name, read = MARIADB_OPTIONS[plain]
        try:
            options[name] = read(value)
        except (ValueError, KeyError):
            raise InvalidInput(
                f"the option `{written[:64]}` in the database URL has a value that it cannot take"
            ) from None
    return options


def _with_tls(parameters: dict[str, object]) -> dict[str, object]:
    """The driver has no modes, and checks no certificate against the system's authorities unless it gets a context."""
    for name in ("ssl_ca", "ssl_cert", "ssl_key"):
        if name in parameters and not os.access(str(parameters[name]), os.R_OK):
            raise Unavailable(f"the file that `{name}` names in the database URL cannot be read")
    mode = parameters.pop("tls", "preferred")
    if mode == "preferred":
        return parameters
    if mode == "disabled":
        return parameters | {"ssl_disabled": True}
    import ssl

    files = {name: str(parameters.pop(name)) for name in list(parameters) if name.startswith("ssl_")}
    is_verified = mode != "required" or "ssl_ca" in files
    try:
        if is_verified:
            context = ssl.create_default_context(cafile=files.get("ssl_ca"))
        else:  # loading the system's authorities would only slow every command
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if "ssl_cert" in files:
            context.load_cert_chain(files["ssl_cert"], files.get("ssl_key"), files.get("ssl_key_password", ""))
    except OSError as error:
        raise Unavailable(f"a certificate or key that the database URL names cannot be used: {error}") from None
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the certificates that MySQL makes for itself would fail it
    context.check_hostname = mode == "verify_identity"
    if not is_verified:
        context.verify_mode = ssl.CERT_NONE
    return parameters | {"ssl": context}
