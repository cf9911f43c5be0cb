"""Reads an offline W&B run. Its file is a LevelDB log of protobuf records."""

import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK_SIZE = 32768
HEADER_SIZE = 7
FULL_FRAGMENT = 1
LAST_FRAGMENT = 4


def read_records(directory):
    (path,) = directory.glob("wandb/offline-run-*/*.wandb")
    data = path.read_bytes()
    offset = HEADER_SIZE
    payload = b""
    while offset + HEADER_SIZE <= len(data):
        if (padding := BLOCK_SIZE - offset % BLOCK_SIZE) < HEADER_SIZE:
            offset += padding
            continue
        _, length, fragment_type = struct.unpack_from("<IHB", data, offset)
        payload += data[offset + HEADER_SIZE : offset + HEADER_SIZE + length]
        offset += HEADER_SIZE + length
        if fragment_type in (FULL_FRAGMENT, LAST_FRAGMENT):
            yield Record.FromString(payload)
            payload = b""
