"""Xet storage for the loopback Hub: it puts together the files that hf_xet sends in pieces.

A xorb is a run of chunks. A shard says which chunks of which xorbs make up each file. The formats
are at https://huggingface.co/docs/xet/xorb and https://huggingface.co/docs/xet/shard.
"""

import struct

_RECORD = 48
_HAS_VERIFICATION, _HAS_METADATA = 1 << 31, 1 << 30


def chunks_of(xorb):
    chunks, at = [], 0
    while at < len(xorb) and not xorb.startswith(b"XETBLOB", at):
        size, compression = int.from_bytes(xorb[at + 1 : at + 4], "little"), xorb[at + 4]
        assert compression == 0, "set HF_XET_XORB_COMPRESSION_POLICY=none"
        chunks.append(xorb[at + 8 : at + 8 + size])
        at += 8 + size
    return chunks


def files_of(shard, xorbs):
    """Each file's bytes. `xorbs` has the chunks of each xorb, by its hash as a URL spells it."""
    at = _RECORD
    while shard[at : at + 32] != b"\xff" * 32:
        flags, count = struct.unpack_from("<II", shard, at + 32)
        pieces = []
        for index in range(1, count + 1):
            *words, _, _, start, end = struct.unpack_from("<4Q4I", shard, at + index * _RECORD)
            pieces += xorbs["".join(f"{word:016x}" for word in words)][start:end]
        yield b"".join(pieces)
        checks = count if flags & _HAS_VERIFICATION else 0
        at += _RECORD * (1 + count + checks + bool(flags & _HAS_METADATA))
