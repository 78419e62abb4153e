"""Writes each module of this package as a C++ header. Only the build uses it.

| In the module | In its header |
|---|---|
| `PAGE_TOKENS = 64`, defined or imported | `constexpr int kPageTokens = 64;` |
| An `IntEnum` or a `Struct` | An `enum class` or a `struct` of the same name |
| `GEMVS`, a tuple of kernels | `#define WARPNET_GEMVS(X)`, which calls `X(name, template arguments)` for each |
"""

from collections.abc import Iterator
from enum import IntEnum
from importlib import import_module
from types import ModuleType

from warpnet.backends.cuda.interface.structs import Struct, fields_of, layout_of

MODULES = (
    "common",
    "attention",
    "convolution",
    "delta",
    "elementwise",
    "experts",
    "fp8",
    "gemm",
    "mma_gemm",
    "post_norm",
    "project",
    "rows",
    "speech",
    "tensors",
    "tiles",
    "tokens",
)


def headers() -> dict[str, str]:
    """The text of each header, by its file's name."""
    return {f"{name}.h": "\n".join(_lines(import_module(f"{__package__}.{name}"))) + "\n" for name in MODULES}


def _lines(module: ModuleType) -> Iterator[str]:
    yield f"// Generated from {module.__name__.replace('.', '/')}.py, which documents it."
    yield "#pragma once"
    yield "#include <cstdint>"
    members = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    classes = [value for value in members.values() if isinstance(value, type) and issubclass(value, Struct | IntEnum)]
    homes = {kind.__module__.rpartition(".")[2] for kind in classes if kind.__module__ != module.__name__}
    yield from (f'#include "interface/{home}.h"' for home in MODULES if home in homes)
    yield "namespace warpnet {"
    for name, value in members.items():
        if name.isupper() and type(value) is int:
            yield f"constexpr int {_constant(name)} = {value};"
        elif name.isupper() and isinstance(value, tuple) and hasattr(value[0], "kernel"):
            calls = (f'  X("{each.kernel}", {", ".join(map(_literal, each.template))})' for each in value)
            yield " \\\n".join([f"#define WARPNET_{name}(X)", *calls])
    for kind in classes:
        if kind.__module__ == module.__name__:
            yield from _enum(kind) if issubclass(kind, IntEnum) else _struct(kind)
    yield "}  // namespace warpnet"


def _constant(name: str) -> str:
    return "k" + name.title().replace("_", "")


def _literal(value: object) -> str:
    if isinstance(value, IntEnum):
        return f"{type(value).__name__}::{_constant(value.name)}"
    return str(value).lower()


def _enum(kind: type[IntEnum]) -> Iterator[str]:
    members = ", ".join(f"{_constant(member.name)} = {member.value}" for member in kind)
    yield f"enum class {kind.__name__} {{ {members} }};"


def _struct(kind: type[Struct]) -> Iterator[str]:
    yield f"struct alignas(8) {kind.__name__} {{"
    yield f'  static constexpr const char* kName = "{kind.__name__}";'
    for field in fields_of(kind):
        yield f"  {field.c_type} {field.name}{f'[{field.length}]' if field.length else ''};"
    yield "};"
    yield f"static_assert(sizeof({kind.__name__}) == {layout_of(kind).format.size});"
