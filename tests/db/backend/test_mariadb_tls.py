"""No TLS option of a MariaDB URL is dropped."""

import itertools
import ssl
import subprocess
from contextlib import closing

import pytest

from tests.support import servers
from tsbridge.db.backend import connection, urls
from tsbridge.errors import InvalidInput, Unavailable

pytestmark = pytest.mark.xdist_group("mariadb_tls")


class WithTls(servers.MariaDB):
    """Its certificate is for 127.0.0.1, and not for localhost."""

    def prepare(self):
        super().prepare()
        with (self.dir / "init.sql").open("a") as init:
            init.write(f"GRANT ALL ON *.* TO holder@'127.0.0.1' IDENTIFIED BY '{servers.PASSWORD}' REQUIRE X509;\n")
        signed = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
        for name, more in {
            "ca": ["-nodes"],
            "other": ["-nodes"],
            "server": ["-nodes", *signed, "-addext", "subjectAltName=IP:127.0.0.1"],
            "client": ["-passout", "pass:sesame", *signed],
        }.items():
            files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
            key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
            subprocess.run(["openssl", "req", "-x509", *key, *files, *more], check=True, **self.as_user)

    def command(self):
        files = {"ca": "ca.pem", "cert": "server.pem", "key": "server.key"}
        return [*super().command(), *(f"--ssl-{kind}={self.dir}/{name}" for kind, name in files.items())]


@pytest.fixture(scope="module")
def secure(need):
    need(WithTls.present() and servers.which("openssl"), "a mariadb server, the extra [mariadb] and openssl")
    with closing(WithTls()) as server:
        yield server


def outcome(url):
    try:
        with closing(urls.server_at(url)) as database:
            database.connect()
            return "encrypted" if database.execute_sql("SHOW STATUS LIKE 'Ssl_cipher'").fetchone()[1] else "plain"
    except (InvalidInput, Unavailable, *connection.FAULTS) as error:
        return str(error)


@pytest.mark.parametrize(
    ("host", "options", "expected"),
    [
        ("127.0.0.1", "", "encrypted"),
        ("127.0.0.1", "ssl=false", "plain"),
        ("127.0.0.1", "ssl_disabled=true&ssl_verify_cert=false", "plain"),
        ("127.0.0.1", "ssl=true&ssl_verify_cert=false", "encrypted"),
        ("127.0.0.1", "ssl=true&ssl_verify_cert=true&ssl_verify_identity=true", "verify failed"),
        ("127.0.0.1", "ssl_verify_cert=true", "verify failed"),
        ("127.0.0.1", "sslmode=verify-ca&useSSL=true", "verify failed"),
        ("127.0.0.1", "ssl-ca={dir}/other.pem", "verify failed"),
        ("127.0.0.1", "ssl=true&ssl_verify_identity=true&ssl-ca={dir}/ca.pem", "encrypted"),
        ("localhost", "ssl=true&ssl_verify_identity=true&ssl-ca={dir}/ca.pem", "mismatch"),
        ("localhost", "ssl=true&ssl_verify_cert=true&ssl-ca={dir}/ca.pem", "encrypted"),
        ("127.0.0.1", "ssl=true&ssl_disabled=true", "`ssl` and `ssl_disabled` in the database URL contradict"),
        ("127.0.0.1", "ssl-mode=VERIFY_CA&ssl_mode=REQUIRED", "`ssl_mode` has two values"),
        ("127.0.0.1", "ssl-key={dir}/client.key", "needs `ssl-cert`"),
        ("127.0.0.1", "ssl-ca=", "cannot be read"),
        ("127.0.0.1", "ssl-ca={dir}/ca.key", "cannot be used"),
        ("127.0.0.1", "ssl_verify_cert=", "a value that it cannot take"),
        ("127.0.0.1", "ssl-crl={dir}/ca.pem", "the option `ssl-crl`"),
    ],
)
def test_the_server_is_checked_as_the_url_asks(secure, host, options, expected):
    url = secure.new_url(address=f"{host}:{secure.port}")
    assert expected in outcome(f"{url}?{options.format(dir=secure.dir)}")


def test_the_systems_authorities_serve_where_none_is_named(secure, make_site):
    site = make_site(db=f"{secure.new_url()}?ssl=true&ssl_verify_cert=true&ssl_verify_identity=true")
    assert "certificate verify failed" in site.cli("init", "--no-crontab", code=1).stderr
    site.cli("init", "--no-crontab", env={"SSL_CERT_FILE": f"{secure.dir}/ca.pem"})
    site.tick()
    site.cli("submit", "--wait", "true", env={"SSL_CERT_FILE": f"{secure.dir}/ca.pem"})


def test_a_client_certificate_is_shown(secure):
    url = f"{secure.new_url()}?user=holder"
    files = f"ssl-cert={secure.dir}/client.pem&ssl-key={secure.dir}/client.key"
    assert "Access denied" in outcome(url)
    assert "cannot be used" in outcome(f"{url}&{files}")
    assert outcome(f"{url}&{files}&ssl-key-password=sesame") == "encrypted"


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("[client]\nssl-ca={dir}/ca.pem", "", "encrypted"),
        ("[client]\nssl-ca={dir}/other.pem", "", "verify failed"),
        ("[client]\nssl-ca={dir}/other.pem", "&ssl=true", "`ssl-ca` in"),
        ("[client]\nssl-verify-server-cert", "", "`ssl-verify-server-cert` in"),
        ("[client]\nuser=tester", "&ssl_verify_cert=true", "verify failed"),
        ("[client]\nuser=tester", "&read_default_group=mine", "has no group [mine]"),
        ("password=hunter2", "", "cannot be read"),
    ],
)
def test_an_option_file_takes_effect_or_is_refused(secure, tmp_path, text, options, expected):
    (tmp_path / "my.cnf").write_text(text.format(dir=secure.dir))
    said = outcome(f"{secure.new_url()}?read_default_file={tmp_path}/my.cnf{options}")
    assert expected in said
    assert "hunter2" not in said


def test_any_three_options_are_all_obeyed_or_cannot_be(secure, monkeypatch):
    monkeypatch.setattr(ssl.SSLContext, "load_default_certs", lambda *arguments: None)  # slow, and not the point
    levels = ["never", "if possible", "always", "certificate", "name"]
    satisfied_by = {
        "ssl=true": levels[2:],
        "useSSL=false": levels[:1],
        "ssl-mode=DISABLED": levels[:1],
        "ssl-mode=PREFERRED": levels[1:],
        "ssl-mode=REQUIRED": levels[2:],
        "ssl-mode=VERIFY_CA": levels[3:],
        "ssl-mode=VERIFY_IDENTITY": levels[4:],
        "sslaccept=strict": levels[4:],
        "sslaccept=accept_invalid_certs": levels[2:3],
        "ssl_disabled=true": levels[:1],
        "ssl_disabled=false": levels[1:],
        "ssl_verify_cert=true": levels[3:],
        "ssl_verify_cert=false": levels[:3],
        "ssl_verify_identity=true": levels[4:],
        "ssl_verify_identity=false": levels[:4],
        f"ssl_ca={secure.dir}/ca.pem": levels[3:],
    }

    def level_of(url):
        parameters = urls.server_at(url).connect_params
        if "ssl" not in parameters:
            return "never" if parameters.get("ssl_disabled") else "if possible"
        if parameters["ssl"].verify_mode == ssl.CERT_NONE:
            return "always"
        return "name" if parameters["ssl"].check_hostname else "certificate"

    for options in itertools.product(satisfied_by, repeat=3):
        url = f"mariadb://u@127.0.0.1/d?{'&'.join(options)}"
        possible = set(levels).intersection(*(satisfied_by[option] for option in options))
        names = {option.partition("=")[0] for option in options}
        if possible and len(names) == len(set(options)):
            assert level_of(url) in possible, options
        else:
            with pytest.raises(InvalidInput, match=r"contradict|two values"):
                level_of(url)
