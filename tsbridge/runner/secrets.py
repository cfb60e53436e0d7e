"""Hides secrets in a stream of bytes. The stream keeps its length, so a file can be masked in place."""

from collections.abc import Iterable


class Masker:
    def __init__(self, secrets: Iterable[bytes]) -> None:
        # The longest goes first, since it may contain another. Each holds back what could be its own beginning.
        self.held = dict.fromkeys(sorted(secrets, key=len, reverse=True), b"")

    def feed(self, data: bytes, last: bool = False) -> bytes:
        for secret, held in self.held.items():
            data = (held + data).replace(secret, b"*" * len(secret))
            cut = len(data) if last else max(0, len(data) - len(secret) + 1)
            while cut < len(data) and not (data[cut] == secret[0] and secret.startswith(data[cut:])):
                cut += 1
            data, self.held[secret] = data[:cut], data[cut:]
        return data
