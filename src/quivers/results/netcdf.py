"""NetCDF-4 files that end in a seal: the format's version and a checksum.

HDF5 keeps no checksum of text, and can hang or crash on a damaged file, so it reads only what the seal has cleared.
Other readers ignore bytes past the end.
"""

from __future__ import annotations

import io
import os
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import h5netcdf
import h5py
import numpy as np

from quivers.errors import DataError
from quivers.results.tidy import LabelledArray, LabelledArrays, coordinates_of

FORMAT = 3
_SEAL = re.compile(rb"\nquivers result, format ([1-9]\d*), crc32 ([0-9a-f]{8})\n\Z")
_BLOCK = 2**22


def write(
    path: str | os.PathLike[str], groups: Mapping[str, LabelledArrays], attributes: Mapping[str, str | int]
) -> None:
    with open(path, "w+b", buffering=0) as disk, _Unfailing(disk) as file, h5netcdf.File(file, "w") as root:
        root.attrs.update({name: _storable(value) for name, value in attributes.items()})
        for name, group in groups.items():
            _write_group(root.create_group(name), group)
    with open(path, "r+b") as whole:
        checksum = _checksum(whole, whole.seek(0, os.SEEK_END))
        whole.write(f"\nquivers result, format {FORMAT}, crc32 {checksum:08x}\n".encode())


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[Callable[[str], np.ndarray]]:
    """Gives a function from `group/variable` to its values."""
    with open(path, "rb") as file:
        _check_seal(file, path)
        with h5netcdf.File(file, "r") as root:

            def read(place: str) -> np.ndarray:
                variable = root[place]
                values = np.asarray(variable[...])
                return values.astype(bool) if variable.attrs.get("dtype") == "bool" else values

            yield read


def _write_group(target: Any, group: LabelledArrays) -> None:
    """By h5netcdf alone, as a plain install has no xarray."""
    target.dimensions = {
        name: size for array in group.values() for name, size in zip(array.coordinates, array.values.shape, strict=True)
    }
    labelled = {
        name: LabelledArray(labels, {name: labels}) for name, labels in coordinates_of(group).items() if len(labels)
    }
    for name, variable in (labelled | group).items():
        values, dtype = variable.values, variable.values.dtype
        if dtype.kind == "O":
            values, dtype = np.array(list(map(_storable, values)), dtype=object), h5py.string_dtype()
        elif dtype.kind == "b":
            values, dtype = values.astype(np.int8), np.dtype(np.int8)
        stored = target.create_variable(name, tuple(variable.coordinates), dtype, values)
        if variable.values.dtype.kind == "b":
            stored.attrs["dtype"] = "bool"  # NetCDF has no booleans, and this is how xarray marks them.


def _storable(value: Any) -> Any:
    """HDF5's strings are UTF-8 without NUL."""
    return value.replace("\0", "\\0").encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _checksum(file: IO[bytes], length: int) -> int:
    file.seek(0)
    checksum = 0
    for start in range(0, length, _BLOCK):
        checksum = zlib.crc32(file.read(min(_BLOCK, length - start)), checksum)
    return checksum


def _check_seal(file: IO[bytes], path: object) -> None:
    is_hdf5 = file.read(8) == b"\x89HDF\r\n\x1a\n"
    start = file.seek(max(file.seek(0, os.SEEK_END) - 64, 0))
    seal = _SEAL.search(file.read())
    if not seal:
        hint = "It was cut short, or another program wrote or changed it." if is_hdf5 else "`result.save` writes those."
        raise DataError(f"{path} is not a {'whole ' * is_hdf5}Quivers result.", hint=hint)
    if int(seal[1]) > FORMAT:
        message = f"{path} is a result in format {int(seal[1])}, and this version of Quivers reads up to {FORMAT}."
        raise DataError(message, hint="Upgrade Quivers.")
    if _checksum(file, start + seal.start()) != int(seal[2], 16):
        raise DataError(f"{path} is damaged: its checksum does not match.")


class _Unfailing(io.RawIOBase):
    """A file that goes on in memory if the disk fails, and raises the failure when it is left.

    HDF5 can crash after a write that fails, or that it cannot read back.
    Writing to a `BytesIO` first would be as safe, but for 80 MB of draws it took 90 MB more memory, against 4 MB.
    """

    def __init__(self, disk: IO[bytes]) -> None:
        self.file = disk
        self.failure: OSError | None = None

    def write(self, data: Any) -> int:
        left = whole = memoryview(data).cast("B")
        while left:
            left = left[self._surely("write", left) :]
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        return self._surely("truncate", size)

    def readinto(self, buffer: Any) -> int:
        """HDF5 expects zeros past the end."""
        target = memoryview(buffer).cast("B")
        target[:] = self.file.read(len(target)).ljust(len(target), b"\0")
        return len(target)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self.file.seek(offset, whence)

    def __exit__(self, *_: object) -> None:
        if self.failure:
            raise self.failure

    def _surely(self, method: str, argument: Any) -> int:
        try:
            return getattr(self.file, method)(argument)
        except OSError as error:
            self.failure, position = error, self.file.tell()
            self.file.seek(0)
            self.file = io.BytesIO(self.file.read())
            self.file.seek(position)
            return getattr(self.file, method)(argument)
