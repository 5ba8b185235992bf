"""A reader that follows docs/format.md and uses none of Relume's code."""

import json
from itertools import pairwise
from math import prod

import numpy as np
import zstandard
from xxhash import xxh3_64_intdigest, xxh3_128_digest, xxh32_hexdigest


def document(path):
    data = path.read_bytes()
    fields = json.loads(data)
    assert xxh3_128_digest(data[47:]).hex() == fields["checksum"] and fields["format"] == 3
    return fields


def times(factor, cell):
    """A product in GF(2^8)."""
    total, cell = np.zeros(len(cell), int), cell.astype(int)
    for bit in range(8):
        total ^= cell * (factor >> bit & 1)
        cell = (cell << 1) ^ (cell >> 7) * 0x11D
    return total.astype("u1")


def inverse(value):
    return next(other for other in range(256) if times(value, np.array([other]))[0] == 1)


class Run:
    def __init__(self, folders):
        self.files = {str(path.relative_to(folder)): path for folder in folders for path in folder.rglob("*")}
        self.record = document(self.files[max(name for name in self.files if name.startswith("commits/"))])

    def whole(self, name):
        """A data file's body and index, also where a delta stands for it."""
        if name in self.files:
            return self.files[name].read_bytes()
        (delta,) = (each for each in self.files if each.startswith(f"{name}.delta-"))
        data, base = self.files[delta].read_bytes(), self.whole(f"data/{delta[-34:]}/{name.rpartition('/')[2]}")
        base = base[: -16 * -(-len(base) // ((4 << 20) + 16))]
        body_bytes = int.from_bytes(data[-24:-16], "little")
        count = -(-body_bytes // (4 << 20))
        ends = np.frombuffer(data[-24 - 8 * count : -24], "<u8").tolist()
        assert xxh3_128_digest(data[ends[-1] : -16]) == data[-16:]
        base, blocks = base[:body_bytes].ljust(body_bytes, b"\0"), []
        for number, (start, end) in enumerate(pairwise([0, *ends])):
            blocks.append(_patched(base[number << 22 :][: 4 << 20], data[start:end]))
        return b"".join(blocks) + data[ends[-1] :][: 16 * count]

    def history(self):
        legs = {}
        for name in sorted(name for name in self.files if name.startswith("journal/0")):
            lines = (line.partition(b" ") for line in self.files[name].read_bytes().splitlines())
            sound = [json.loads(text) for checksum, _, text in lines if xxh32_hexdigest(text).encode() == checksum]
            legs.setdefault(name[len("journal/") : -len("-00000000.log")], []).extend(sound)
        leg, last, rows = max(legs), float("inf"), []
        while leg:
            start, *lines = legs[leg]
            rows[:0] = [
                {"step": step, **each.get("metrics", {})}
                for each in lines
                if "after" not in each
                for step in range(each.get("first", each["step"]), min(each["step"], last) + 1)
            ]
            leg, last = start["after"], min(start["step"], last)
        return rows

    def verified(self, entry):
        name, _, body_bytes, _, digest = entry
        data = self.whole(name)
        blocks = (data[start : min(start + (4 << 20), body_bytes)] for start in range(0, body_bytes, 4 << 20))
        assert b"".join(map(xxh3_128_digest, blocks)) == data[body_bytes:]
        assert xxh3_128_digest(data[body_bytes:]).hex() == digest
        return data

    def manifest(self, rank):
        main = self.record["ranks"][rank][0]
        return json.loads(self.verified(main)[main[2] - main[3] : main[2]])

    def array(self, node, rank):
        whole = np.zeros(node["shape"], node["dtype"])
        for holder, entries in enumerate(self.record["ranks"]):
            for label, pieces in self.manifest(holder)["pieces"].items():
                entry = next(each for each in entries if each[0].endswith(f"-{label}.safetensors"))
                data, position = self.verified(entry), entry[1]
                for key, domain, offset, shape, item_bytes in pieces:
                    if (key, domain) == (node["key"], node.get("domain", rank)):
                        where = tuple(slice(start, start + length) for start, length in zip(offset, shape, strict=True))
                        whole[where] = np.frombuffer(data, whole.dtype, prod(shape), position).reshape(shape)
                    position += prod(shape) * item_bytes
        return whole

    def parity(self):
        """Each parity file's name, and the bytes that it should have."""
        for path in (path for name, path in self.files.items() if "/guard-" in name):
            for name, (lanes, data, parity), cell_bytes, files in document(path)["communities"]:
                for position in range(len(files)) if parity else ():
                    member, lane = divmod(position, lanes)
                    contents = [self.files[file[0]].read_bytes() if file else b"" for file in files[lane::lanes]]
                    yield (
                        f"{name}-{position}.bin",
                        b"".join(_entries(name, lane, member, contents, data, parity, cell_bytes)),
                    )


def _patched(block, frame):
    if len(frame) in (0, len(block)):
        return frame or block
    width = frame[0]
    planes = np.frombuffer(zstandard.ZstdDecompressor().decompressobj().decompress(frame[1:]), "u1")
    changes = planes.reshape(4 + width, -1).T
    words = np.frombuffer(block + bytes(-len(block) % width), "u1").reshape(-1, width).copy()
    words[changes[:, :4].copy().view("<u4")[:, 0].cumsum()] ^= changes[:, 4:]
    return words.tobytes()[: len(block)]


def _entries(name, lane, member, contents, data, parity, cell_bytes):
    width = data + parity
    for row in range(-(-max(map(len, contents)) // (data * cell_bytes))):
        for j in range(parity):
            stripe = (member - j) % width
            total, sums = np.zeros(cell_bytes, "u1"), b""
            for i in range(data):
                cell = contents[(stripe + parity + i) % width][(row * data + i) * cell_bytes :][:cell_bytes]
                padded = np.frombuffer(cell.ljust(cell_bytes, b"\0"), "u1")
                total ^= times(1 if parity == 1 else inverse((data + j) ^ i), padded)
                sums += xxh3_128_digest(cell)
            seed = xxh3_64_intdigest(f"{name} {lane} {row} {stripe} {j}".encode())
            yield total.tobytes() + sums + xxh3_128_digest(total.tobytes() + sums, seed=seed)
