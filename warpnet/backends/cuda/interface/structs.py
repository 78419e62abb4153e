"""Dataclasses that stand for C structs, and their bytes."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from operator import attrgetter
from typing import Annotated, Any, NamedTuple, get_args

from warpnet.core.tensor import Tensor

Pointer = Tensor | int | None
"""A tensor's first element, an address, or null."""

In = Annotated[Pointer, "const void*"]
IntsIn = Annotated[Pointer, "const int*"]
FloatsIn = Annotated[Pointer, "const float*"]
Out = Annotated[Pointer, "void*"]
IntsOut = Annotated[Pointer, "int*"]
FloatsOut = Annotated[Pointer, "float*"]
Int64 = Annotated[int, "int64_t"]
Double = Annotated[float, "double"]

_CODES = {"int": "i", "float": "f", "bool": "?", "int64_t": "q", "double": "d"}
_ALIGN = "0Q"  # every struct is aligned to 8 bytes


class Struct:
    """Base class of the params. A field is a number, a pointer, an enum, another struct, or an array.

    An array is annotated with its length, as in `Annotated[tuple[In, ...], 3]`, and is padded with zeros.
    """


class Field(NamedTuple):
    """One field of a struct."""

    name: str
    c_type: str
    python_type: Any
    length: int | None  # of an array

    @property
    def is_pointer(self) -> bool:
        """Whether the field holds addresses."""
        return self.c_type.endswith("*")


def fields_of(kind: type[Struct]) -> Iterator[Field]:
    """The fields of a struct, in order."""
    for name, annotation in kind.__annotations__.items():
        length = None
        if _is_annotated(annotation) and isinstance(get_args(annotation)[1], int):
            array, length = get_args(annotation)
            annotation = get_args(array)[0]
        c_type = get_args(annotation)[1] if _is_annotated(annotation) else annotation.__name__
        yield Field(name, c_type, annotation, length)


def _is_annotated(annotation: object) -> bool:
    return hasattr(annotation, "__metadata__")


def _is_a(annotation: Any, base: type) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, base)


class Layout:
    """A struct as a flat list of values, with nested structs and arrays spelled out."""

    def __init__(self, kind: type[Struct]) -> None:
        self.leaves: list[Field] = []
        """The fields that are not structs, named by their dotted paths."""
        self.format = struct.Struct("".join(self._codes(kind, "")))
        self._get = attrgetter(*(leaf.name for leaf in self.leaves))
        self._arrays = [(index, leaf.length) for index, leaf in enumerate(self.leaves) if leaf.length]
        flat = [leaf for leaf in self.leaves for _ in range(leaf.length or 1)]
        self.pointers = [index for index, leaf in enumerate(flat) if leaf.is_pointer]
        """The indices of all pointers among the values."""
        self.outputs = [index for index in self.pointers if not flat[index].c_type.startswith("const")]
        """The indices of the pointers through which the kernel writes."""

    def values(self, params: Struct) -> list[Any]:
        """What `format` packs, once the pointers have been replaced by addresses."""
        values = list(self._get(params))
        for index, length in reversed(self._arrays):
            values[index : index + 1] = (*values[index], *[0] * (length - len(values[index])))
        return values

    def _codes(self, kind: type[Struct], prefix: str) -> Iterator[str]:
        yield _ALIGN
        for field in fields_of(kind):
            if _is_a(field.python_type, Struct):
                yield from self._codes(field.python_type, f"{prefix}{field.name}.")
            else:
                self.leaves.append(field._replace(name=prefix + field.name))
                code = "Q" if field.is_pointer else "i" if _is_a(field.python_type, IntEnum) else _CODES[field.c_type]
                yield f"{field.length or 1}{code}"
        yield _ALIGN


_LAYOUTS: dict[type[Struct], Layout] = {}


def layout_of(kind: type[Struct]) -> Layout:
    """The layout of a struct, which is worked out once."""
    return _LAYOUTS.get(kind) or _LAYOUTS.setdefault(kind, Layout(kind))
