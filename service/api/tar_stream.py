"""A tar file that is never written: any stretch of it can be streamed from its members."""

import hashlib
import tarfile
from collections.abc import Iterator, Mapping
from datetime import datetime
from itertools import chain

from service.api.downloads import Download


def as_tar(members: Mapping[str, Download], modified: datetime) -> Download:
    pieces = []
    for path, member in members.items():
        header = tarfile.TarInfo(path)
        header.size, header.mtime = member.size, int(modified.timestamp())
        pieces += [
            Download.of_bytes(header.tobuf()),
            member,
            Download.of_bytes(bytes(-member.size % tarfile.BLOCKSIZE)),
        ]
    pieces.append(Download.of_bytes(bytes(2 * tarfile.BLOCKSIZE)))

    def stretches(start: int, end: int) -> Iterator[Iterator[bytes]]:
        for piece in pieces:
            if max(start, 0) < min(end, piece.size):
                yield piece.read(max(start, 0), min(end, piece.size))
            start, end = start - piece.size, end - piece.size

    tag = hashlib.sha256(" ".join(piece.tag for piece in pieces).encode()).hexdigest()
    size = sum(piece.size for piece in pieces)
    return Download(size, tag, lambda start, end: chain.from_iterable(stretches(start, end)), is_tag_sha256=False)
