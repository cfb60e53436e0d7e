"""Keeps what a `for_each` command prints as a file with one item on each line."""

import os

from tsbridge.runner import records

MOST_ITEMS = 100_000
MOST_BYTES = 100 << 20
LONGEST_ITEM = 100_000  # a variable cannot be much longer


class ItemWriter:
    def __init__(self, path: str, secrets: frozenset[str]) -> None:
        self._path = path
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        self._file = open(path, "wb", opener=records.private)  # noqa: SIM115
        self._all_secrets = {os.fsencode(secret): secret for secret in secrets}
        self._rest = b""  # of a line that has yet to end
        self._size = 0
        self.count = 0
        self.secrets: set[str] = set()  # those that the items hold
        self.fault: str | None = None  # once it has one, it keeps nothing more

    def write(self, data: bytes, stream: int = 1) -> None:
        if self.fault or self._file.closed:
            return
        if not self._size:
            data = data.removeprefix(b"\xef\xbb\xbf")
        self._size += len(data)
        *lines, self._rest = (self._rest + data).split(b"\n")
        items = [line.removesuffix(b"\r") for line in lines if line.strip()]
        self.count += len(items)
        text = b"".join(item + b"\n" for item in items)
        self.secrets.update(secret for encoded, secret in self._all_secrets.items() if encoded in text)
        if self.count > MOST_ITEMS:
            self.fault = f"the list has more than {MOST_ITEMS:,} items"
        elif self._size > MOST_BYTES:
            self.fault = "the list is larger than 100 MiB"
        elif max(map(len, [*items, self._rest])) > LONGEST_ITEM:
            self.fault = f"an item of the list is longer than {LONGEST_ITEM:,} bytes"
        elif b"\0" in data:
            self.fault = "the list has a NUL byte; print one item on each line"
        else:
            self._keep(text)

    def _keep(self, text: bytes) -> None:
        try:
            self._file.write(text)
        except OSError as error:
            self.fault = f"the list cannot be kept: {error.strerror}"

    def close(self) -> None:
        """It must survive a power cut, as the result that counts on it does."""
        if self._rest:
            self.write(b"\n")
        try:
            self._file.close()
            folder = os.path.dirname(self._path)
            for path in (self._path, folder, os.path.dirname(folder)):
                records.sync(path)
        except OSError as error:
            self.fault = self.fault or f"the list cannot be kept: {error.strerror}"
