"""Hides secrets in a stream of bytes. Each byte of a secret becomes an asterisk, so the stream keeps its length."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import groupby

OPENING = 8  # the length of the beginnings that are looked for, before a whole secret is compared


class Masker:
    """A set of secrets, prepared once for any number of streams."""

    def __init__(self, secrets: Iterable[bytes]) -> None:
        self.secrets = sorted(set(secrets) - {b""})
        self._longest = max(map(len, self.secrets), default=0)
        self._openings = {secret[:length] for secret in self.secrets for length in range(1, OPENING + 1)}
        self._whole = set(self.secrets)
        self._pattern = re.compile(_any_of([secret[:OPENING] for secret in self.secrets]))
        self._lengths: dict[bytes, set[int]] = {}  # of the secrets that begin with what the pattern has matched
        for secret in self.secrets:
            if opening := self._pattern.match(secret):
                self._lengths.setdefault(opening[0], set()).add(len(secret))

    def start(self) -> "Stream":
        return Stream(self)

    def mask(self, text: str) -> str:
        masked = self.start().feed(text.encode(errors="surrogateescape"), last=True)
        return masked.decode(errors="surrogateescape")

    def find(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Every place of every secret, overlapping ones too, in one pass however many secrets there are."""
        start = -1
        while self.secrets and (opening := self._pattern.search(data, start + 1)):
            start = opening.start()
            for length in self._lengths[opening[0]]:
                if start + length <= len(data) and data[start : start + length] in self._whole:
                    yield start, start + length

    def undecided_from(self, data: bytes) -> int:
        """Where the longest ending of `data` starts that more bytes could make into a secret."""
        for start in range(max(0, len(data) - self._longest + 1), len(data)):
            if data[start : start + OPENING] in self._openings and self._begins_a_secret(data[start:]):
                return start
        return len(data)

    def _begins_a_secret(self, beginning: bytes) -> bool:
        following = bisect_right(self.secrets, beginning)
        return following < len(self.secrets) and self.secrets[following].startswith(beginning)


@lru_cache(maxsize=8)
def masker_of(secrets: frozenset[str]) -> Masker:
    """The runs of a batch share one."""
    return Masker(secret.encode(errors="surrogateescape") for secret in secrets)


class Stream:
    """One command's output. The result does not depend on where its chunks end."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._held = b""  # it may be the beginning of a secret
        self._held_masked = b""  # the same bytes, of which an earlier secret may cover some

    def feed(self, data: bytes, last: bool = False) -> bytes:
        plain = self._held + data
        if not plain:
            return b""
        masked = bytearray(self._held_masked + data)
        for start, stop in self._masker.find(plain):
            masked[start:stop] = b"*" * (stop - start)
        decided = len(plain) if last else self._masker.undecided_from(plain)
        self._held = plain[decided:]
        self._held_masked = bytes(masked[decided:])
        del masked[decided:]
        return bytes(masked)


def _any_of(texts: list[bytes]) -> bytes:
    """A pattern for the shortest of these sorted texts that fits. It is a tree, or `re` would try each text in turn."""
    if not all(texts):
        return b""
    branches = [
        re.escape(first) + _any_of([text[1:] for text in group])
        for first, group in groupby(texts, key=lambda text: text[:1])
    ]
    return b"(?:" + b"|".join(branches) + b")"
