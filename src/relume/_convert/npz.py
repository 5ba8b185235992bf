"""Writing NumPy's .npz format. `np.savez` would need every array in memory."""

from __future__ import annotations

import struct
import zipfile

import numpy as np

from relume._convert.datasets import Contents, Dataset


def write(path: str, contents: Contents, step: int) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = f"step {step}".encode()
        for dataset, parts in contents:
            with archive.open(f"{dataset.name}.npy", "w", force_zip64=True) as member:
                member.write(_header(dataset))
                for part in parts:
                    member.write(part.view(np.uint8).data)


def _header(dataset: Dataset) -> bytes:
    """NumPy's own function for this refuses a field whose name is not Latin-1. Escaped, any name is."""
    fields = {"descr": np.lib.format.dtype_to_descr(dataset.dtype), "fortran_order": False, "shape": dataset.shape}
    text = ascii(fields).encode()
    version, size = (1, struct.Struct("<H")) if len(text) < 65_000 else (2, struct.Struct("<I"))
    magic = np.lib.format.magic(version, 0)
    text += b" " * (-(len(magic) + size.size + len(text) + 1) % 64) + b"\n"
    return bytes(magic + size.pack(len(text)) + text)
