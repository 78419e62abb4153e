"""Builds csrc/ into the module warpnet._kernels. Without nvcc the package is built for the CPU alone.

WARPNET_CUDA_ARCHS    architectures to compile for, such as "90a" or "80 89"; "none" builds for the CPU alone.
                      The default is "80 90a". PTX of the oldest is included, for newer cards.
WARPNET_STRICT_BUILD  "1" makes errors of a missing nvcc, arrays or spills in local memory, serialised wgmma and
                      an ignored setmaxnreg.
"""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
import types
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

from build_backend import TOOLKIT, find_nvcc, why_not_from_pypi

SOURCES, GENERATED = Path("csrc"), Path("build/include")
STRICT = os.environ.get("WARPNET_STRICT_BUILD") == "1"
# ptxas reports these as information, so -Werror lets them through.
SLOW_CODE = re.compile(
    r"[1-9]\d* bytes (spill|stack frame)|Potential Performance Loss|is injected|setmaxnreg.* ignored"
)


def architectures() -> list[str]:
    setting = os.environ.get("WARPNET_CUDA_ARCHS") or "80 90a"
    if setting == "none":
        return []
    names = {"90a" if name == "90" else name for name in re.findall(r"[^\s,;]+", re.sub(r"sm_|\.", "", setting))}
    if not names or not all(name == "90a" or (name.isdigit() and int(name) >= 80) for name in names):
        sys.exit(f'WARPNET_CUDA_ARCHS={setting!r}: list architectures from 80 up, such as "80 90a", or "none"')
    return sorted(names, key=lambda name: int(name.rstrip("a")))


NVCC, ARCHITECTURES = find_nvcc(), architectures()


def run(command: list[str]) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise CompileError(f"{' '.join(command)}\n{done.stdout}")
    return done.stdout


def flags_for(source: Path) -> list[str]:
    flags = ["-std=c++17", "-O3", f"-I{SOURCES}", f"-I{GENERATED}", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    if source.suffix == ".cpp":
        import pybind11

        built_for = " ".join(f"sm_{name}" for name in ARCHITECTURES)
        includes = (pybind11.get_include(), sysconfig.get_path("include"))
        return [*flags, f"-DWARPNET_ARCHITECTURES={built_for}", *(f"-I{folder}" for folder in includes)]
    targets = ["90a"] if source.parent.name == "hopper" else ARCHITECTURES
    flags += ["-Xptxas=-v", "-Xfatbin=-compress-all", "--expt-relaxed-constexpr"]
    flags += [f"-gencode=arch=compute_{name},code=sm_{name}" for name in targets]
    if targets[0] != "90a":
        flags.append(f"-gencode=arch=compute_{targets[0]},code=compute_{targets[0]}")
    return flags


def write_interface() -> None:
    """Generate the headers of params and tiles from warpnet/backends/cuda/interface/."""
    package = sys.modules.setdefault("warpnet", types.ModuleType("warpnet"))  # its __init__ needs more than NumPy
    package.__path__ = ["warpnet"]
    from warpnet.backends.cuda.interface.headers import headers

    (GENERATED / "interface").mkdir(parents=True, exist_ok=True)
    for name, text in headers().items():
        (GENERATED / "interface" / name).write_text(text, encoding="utf-8")


def with_headers(source: Path) -> list[Path]:
    """`source` and every header of ours that it reaches."""
    found = [source]
    for path in found:
        names = re.findall(r'#include "(.+)"', path.read_text(encoding="utf-8"))
        included = ((GENERATED if name.startswith("interface/") else SOURCES) / name for name in names)
        found += [header for header in included if header not in found]
    return found


def compile_source(source: Path, compiler_version: str) -> Path:
    """The object file of `source`, compiled unless one was made from the same text, flags and compiler."""
    flags = flags_for(source)
    digest = hashlib.sha256(repr((compiler_version, flags)).encode())
    for path in with_headers(source):
        digest.update(path.read_bytes())
    target = Path("build/objects", source.relative_to(SOURCES)).with_suffix(f".{digest.hexdigest()[:16]}.o")
    log = target.with_suffix(".log")  # written last, so it also marks a finished object
    if not (log.exists() and target.exists()):
        print(f"nvcc {source}", flush=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        for outdated in target.parent.glob(f"{source.stem}.*"):
            outdated.unlink()
        log.write_text(run([NVCC, *flags, "-c", str(source), "-o", str(target)]), encoding="utf-8")
    return target


def slow_code(log: Path) -> Iterator[str]:
    """ptxas's complaints in a compile's log. Only those about local memory do not name their kernel themselves."""
    kernel = ""
    for line in log.read_text(encoding="utf-8").splitlines():
        kernel = line.partition("Compiling entry function ")[2] or kernel
        if SLOW_CODE.search(line):
            yield f"{log}: {line.strip()}" + (f", in {kernel}" if "spill" in line else "")


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        write_interface()
        version = run([NVCC, "--version"])
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with ThreadPoolExecutor(cores) as pool:
            objects = list(pool.map(lambda source: compile_source(Path(source), version), extension.sources))
        if STRICT and (slow := [line for path in objects for line in slow_code(path.with_suffix(".log"))]):
            raise CompileError("\n".join(["some kernels compile to slow code:", *slow]))
        module = Path(self.get_ext_fullpath(extension.name))
        module.parent.mkdir(parents=True, exist_ok=True)
        # A private, static cudart: the module needs only a driver, and cannot clash with another library's runtime.
        link = [NVCC, "-shared", "-cudart=static", "-Xlinker=--exclude-libs,ALL,--strip-all"]
        libraries = Path(NVCC).resolve().parents[1] / "lib"  # where PyPI's toolkit has them; nvcc looks in lib64
        if (libraries / "libcudart_static.a").exists():
            link.append(f"-L{libraries}")
        run([*link, *map(str, objects), "-o", str(module)])


def extensions() -> list[Extension]:
    if ARCHITECTURES and NVCC:
        sources = [path for pattern in ("*.cu", "*.cpp") for path in SOURCES.rglob(pattern)]
        wanted = [path for path in sources if path.parent.name != "hopper" or "90a" in ARCHITECTURES]
        slowest_first = sorted(wanted, key=lambda path: (path.parent.name != "hopper", path))
        return [Extension("warpnet._kernels", [str(path) for path in slowest_first])]
    cause = why_not_from_pypi() or f"run: pip install '{TOOLKIT}'"
    reason = f"nvcc was not found ({cause})" if ARCHITECTURES else "WARPNET_CUDA_ARCHS is none"
    if STRICT and ARCHITECTURES:
        sys.exit(f"{reason}, and WARPNET_STRICT_BUILD needs every kernel compiled")
    print(f"{reason}: building WarpNet for the CPU alone", file=sys.stderr)
    return []


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildKernels})
