"""How an `env_file` is read, and how its values are masked."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsbridge.runner import env_file
from tsbridge.runner.secrets import Masker, masker_of


@pytest.fixture
def load(tmp_path):
    def load(text, **known):
        (tmp_path / "env").write_bytes(os.fsencode(text))
        return env_file.load(str(tmp_path / "env"), known)

    return load


def test_env_files_as_people_write_them(load):
    lines = [
        "\ufeff# keys",
        "",
        "A=1",
        "export B = two words  # why",
        "C='x # y'",
        'D="a\\"b\\\\n"',
        "E=",
        "F=a#b",
        'G="l1',
        'l2"',
        "H= # none",
        "I=True",
    ]
    loaded = load("\r\n".join(lines))
    assert loaded.values == {
        "A": "1",
        "B": "two words",
        "C": "x # y",
        "D": 'a"b\\n',
        "E": "",
        "F": "a#b",
        "G": "l1\nl2",
        "H": "",
        "I": "True",
    }
    assert loaded.secrets == {'a"b\\n', "two words", "x # y"}


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ('"${SITE}"', "Shop"),
        ("$SITE/${SITE}s", "Shop/Shops"),
        ("$HOME/bin", "/home/ann/bin"),
        ('"${SITE:-other}"', "Shop"),
        ("${EMPTY:-other}", "other"),
        ("'${SITE} $HOME'", "${SITE} $HOME"),
        ('"\\$SITE"', "$SITE"),
        ("\\$SITE", "$SITE"),
        ('"\\\\$SITE"', "\\Shop"),
        ("pa$$word$", "pa$$word$"),
        ("pa\\$word", "pa\\$word"),
        ('"$2b$12$SITEs.${UNSET}${SITE"', "$2b$12$SITEs.${UNSET}${SITE"),
        ("$(id) `id`", "$(id) `id`"),
        ("$LATER", "$LATER"),
        ("$DOLLAR", "$SITE"),
        ('"first\\nsecond\\tthird"', "first\nsecond\tthird"),
        ("'first\\nsecond'", "first\\nsecond"),
        ("C:\\new", "C:\\new"),
        ('"C:\\backup"', "C:\\backup"),
        ("caf\udce9", "caf\udce9"),
    ],
)
def test_references_and_escapes(load, written, value):
    loaded = load(f"SITE=Shop\nEMPTY=\nKEY={written}\nLATER=x\n", HOME="/home/ann", SITE="overridden", DOLLAR="$SITE")
    assert loaded.values["KEY"] == value


def test_each_load_sees_the_files_bytes_and_the_runs_variables(load):
    assert [load("A=$RUN", RUN=run).values["A"] for run in "121"] == ["1", "2", "1"]
    assert [load(f"A={value}").values["A"] for value in "121"] == ["1", "2", "1"]


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("STAGE=local", True),
        ("CACHE=file", True),
        ("QUEUE=database", True),
        ("APP_ENV=Production", True),
        ("USE_AUTH=true", True),
        ("DB_PASSWORD=postgres", False),
        ("api_key=test", False),
        ("DB_PW=local", False),
        ("STAGE=hunter2", False),
        ("CODE=4711", False),
        ("PORT=8000", True),
        ("TIMEOUT_MS=300000", True),
        ("RATE=0.25", True),
        ("OFFSET=-3600", True),
        ("CARD_PIN=8000", False),
        ("DB_PASSWORD=123456", False),
        ("ACCOUNT=12345678", False),
    ],
)
def test_everyday_words_and_short_numbers_are_shown_unless_the_name_suggests_a_secret(load, line, shown):
    value = line.partition("=")[2]
    masker = masker_of(load(line).secrets)
    assert masker.mask(value) == (value if shown else "*" * len(value))


def test_each_line_of_a_value_is_masked(load):
    assert masker_of(load('KEY="first\\nsecond"').secrets).mask("second, first") == "******, *****"


@pytest.mark.parametrize("line", ["hunter2", "A='hunter2", "1A=hunter2", ". ./hunter2.env", "A=hunter2\0"])
def test_a_bad_line_is_named_and_not_quoted(load, line):
    with pytest.raises(ValueError, match="env, line 3") as caught:
        load(f"OK='1\n2'\n{line}\n")
    assert "hunter2" not in str(caught.value)


def test_what_would_stop_the_worker_is_refused(load, tmp_path):
    with pytest.raises(ValueError, match="larger than 1 MiB"):
        load("A=" + "x" * (1 << 20))
    with pytest.raises(ValueError, match="line 3: the values grow"):
        load("A=xxxxxxxx\n" + f"A={'$A' * 1000}\n" * 5)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is a pipe"):
        env_file.load(str(tmp_path / "pipe"), {})


letters = st.text("ab.", min_size=1, max_size=12).map(str.encode)


@given(st.lists(letters, max_size=4), st.lists(letters, max_size=12))
def test_every_byte_of_a_secret_is_masked_wherever_the_chunks_end(secrets, chunks):
    whole = b"".join(chunks + secrets)
    expected = bytearray(whole)
    for secret in secrets:
        for start in range(len(whole)):
            if whole.startswith(secret, start):
                expected[start : start + len(secret)] = b"*" * len(secret)
    stream = Masker(secrets).start()
    pieces = chunks + [bytes([byte]) for byte in b"".join(secrets)]
    assert b"".join(map(stream.feed, pieces)) + stream.feed(b"", last=True) == expected
    assert Masker(secrets).start().feed(whole, last=True) == expected


def test_only_what_may_begin_a_secret_is_held_back():
    stream = Masker([b"hunter2"]).start()
    assert [stream.feed(chunk) for chunk in (b"a hunt", b"ed hunt", b"er2")] == [b"a ", b"hunted ", b"*******"]
