"""Keeps SQLite off network file systems, where its locks and its write-ahead log are not safe."""

import os
import re
from pathlib import Path

from tsbridge.errors import InvalidInput

MOUNTS = Path("/proc/self/mounts")
NETWORK = {"nfs", "nfs4", "cifs", "smb3", "afs", "ceph", "lustre", "gpfs", "beegfs", "fuse.glusterfs", "fuse.sshfs"}


def require_local(database: str) -> None:
    kind = _file_system_of(Path(os.path.realpath(database)))
    if kind not in NETWORK:
        return
    first = "move it, with its -wal file, while nothing runs" if os.path.exists(database) else "choose a folder"
    raise InvalidInput(
        f"{database} is on a network file system ({kind}), where SQLite is not safe. To keep it on a local disk, "
        f"{first}, and run `tsbridge init --db sqlite:////FOLDER/tsbridge.db`. Or give --db the URL of a server"
    )


def _file_system_of(path: Path) -> str | None:
    kinds = {}
    for line in MOUNTS.read_bytes().splitlines():
        _, escaped, kind, *_ = line.split(b" ")
        folder = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), escaped)
        kinds[Path(os.fsdecode(folder))] = os.fsdecode(kind)
    return next((kinds[folder] for folder in (path, *path.parents) if folder in kinds), None)
