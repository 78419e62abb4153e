"""Builds csrc/cpu/ into the module warpnet._cpu, and the rest of csrc/ into warpnet._kernels.

Without nvcc the package is built for the CPU alone. Without g++ as well, it runs on NumPy.

WARPNET_CUDA_ARCHS    architectures to compile for, such as "90a" or "80 89"; "none" builds for the CPU alone.
                      The default is those of the cards here, or "80 90a" without one. PTX of the oldest is included,
                      for newer cards.
WARPNET_STRICT_BUILD  "1" makes errors of a missing nvcc, arrays or spills in local memory, serialised wgmma and
                      an ignored setmaxnreg, and of CPU kernels that do not build.
CXX                   the compiler of the CPU kernels. The default is g++.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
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

from build_backend import default_architectures, find_nvcc, why_no_nvcc

SOURCES, GENERATED = Path("csrc"), Path("build/include")
SLOW_FOLDERS = ("attention", "decode", "hopper", "quantized", "rows")  # which start to compile first
STRICT = os.environ.get("WARPNET_STRICT_BUILD") == "1"
# ptxas reports these as information, so -Werror lets them through.
SLOW_CODE = re.compile(
    r"[1-9]\d* bytes (spill|stack frame)|Potential Performance Loss|is injected|setmaxnreg.* ignored"
)

CPU_MODULE, CPU_SOURCES = "warpnet._cpu", SOURCES / "cpu"
CXX = shlex.split(os.environ.get("CXX") or "g++")
# kernels.cpp is compiled once for each instruction set, and variants.cpp chooses among them at run time.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
CPU_VARIANTS = {
    "x86_64": {"amx": [*VNNI, "-DWARPNET_AMX"], "avx512_vnni": VNNI, "avx512": AVX512, "avx2": AVX2},
    "aarch64": {"neon_dotprod": ["-march=armv8.2-a+dotprod"], "neon": []},
}


def architectures() -> list[str]:
    setting = os.environ.get("WARPNET_CUDA_ARCHS") or default_architectures()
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
    # -O1 is for the host's code alone, which does little. Kernels are always optimised in full.
    flags = ["-std=c++17", "-O1", f"-I{SOURCES}", f"-I{GENERATED}", "-Xcompiler=-fPIC,-fvisibility=hidden"]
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


def compile_object(compiler: list[str], version: str, source: Path, flags: list[str], name: str) -> Path:
    """The object file `name` of `source`, compiled unless one was made from the same text, flags and compiler."""
    digest = hashlib.sha256(repr((version, flags)).encode())
    for path in with_headers(source):
        digest.update(path.read_bytes())
    target = Path("build/objects", source.parent.relative_to(SOURCES), f"{name}.{digest.hexdigest()[:16]}.o")
    log = target.with_suffix(".log")  # written last, so it also marks a finished object
    if not (log.exists() and target.exists()):
        print(f"{Path(compiler[0]).name} {source}\n", end="", flush=True)  # one write, since threads share the output
        target.parent.mkdir(parents=True, exist_ok=True)
        for outdated in target.parent.glob(f"{name}.*"):
            outdated.unlink()
        log.write_text(run([*compiler, *flags, "-c", str(source), "-o", str(target)]), encoding="utf-8")
    return target


def compile_all(compiler: list[str], units: list[tuple[Path, list[str], str]]) -> list[Path]:
    """The object file of each source, flags and name, compiled on every core."""
    version = run([*compiler, "--version"])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(cores) as pool:
        return list(pool.map(lambda unit: compile_object(compiler, version, *unit), units))


def build_cpu_module(module: Path) -> None:
    import pybind11

    if not shutil.which(CXX[0]):
        raise CompileError(f"{CXX[0]} was not found")
    if platform.machine() not in CPU_VARIANTS:
        raise CompileError(f"there are none for {platform.machine()}")
    flags = ["-std=c++17", "-O2", f"-I{SOURCES}", "-fPIC", "-fvisibility=hidden", "-fno-math-errno", "-pthread"]
    python = [f"-I{folder}" for folder in (pybind11.get_include(), sysconfig.get_path("include"))]
    units = [(CPU_SOURCES / "bindings.cpp", [*flags, *python, "-O1"], "bindings")]
    for name, options in CPU_VARIANTS[platform.machine()].items():
        units.append((CPU_SOURCES / "kernels.cpp", [*flags, *options, f"-DWARPNET_VARIANT={name}"], name))
    units += [(CPU_SOURCES / f"{name}.cpp", flags, name) for name in ("team", "variants")]
    objects = compile_all(CXX, units)
    module.parent.mkdir(parents=True, exist_ok=True)
    run([*CXX, "-shared", "-pthread", "-s", *map(str, objects), "-o", str(module)])


def slow_code(log: Path) -> Iterator[str]:
    """ptxas's complaints in a compile's log. Only those about local memory do not name their kernel themselves."""
    kernel = ""
    for line in log.read_text(encoding="utf-8").splitlines():
        kernel = line.partition("Compiling entry function ")[2] or kernel
        if SLOW_CODE.search(line):
            yield f"{log}: {line.strip()}" + (f", in {kernel}" if "spill" in line else "")


class BuildKernels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or 2  # both modules at once, since the CPU's few files leave cores idle

    def build_extension(self, extension: Extension) -> None:
        if extension.name == CPU_MODULE:
            self.build_for_cpu(extension)
        else:
            self.build_for_cuda(extension)

    def build_for_cpu(self, extension: Extension) -> None:
        module = Path(self.get_ext_fullpath(extension.name))
        module.unlink(missing_ok=True)  # a failed build must not install an older one
        try:
            build_cpu_module(module)
        except CompileError as error:
            if STRICT:
                raise
            print(f"the CPU kernels were not built, so the CPU will run on NumPy: {error}", file=sys.stderr)

    def build_for_cuda(self, extension: Extension) -> None:
        write_interface()
        objects = compile_all([NVCC], [(path, flags_for(path), path.stem) for path in map(Path, extension.sources)])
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


def cuda_extensions() -> list[Extension]:
    if ARCHITECTURES and NVCC:
        sources = [path for pattern in ("*.cu", "*.cpp") for path in SOURCES.rglob(pattern)]
        sources = [path for path in sources if path.parent != CPU_SOURCES]
        wanted = [path for path in sources if path.parent.name != "hopper" or "90a" in ARCHITECTURES]
        slowest_first = sorted(wanted, key=lambda path: (path.parent.name not in SLOW_FOLDERS, path))
        return [Extension("warpnet._kernels", [str(path) for path in slowest_first])]
    reason = why_no_nvcc() if ARCHITECTURES else "WARPNET_CUDA_ARCHS is none"
    if STRICT and ARCHITECTURES:
        sys.exit(f"{reason}, and WARPNET_STRICT_BUILD needs every kernel compiled")
    print(f"{reason}: building WarpNet for the CPU alone", file=sys.stderr)
    return []


CPU_EXTENSION = Extension(CPU_MODULE, sorted(map(str, CPU_SOURCES.glob("*.cpp"))), optional=not STRICT)

setup(ext_modules=[CPU_EXTENSION, *cuda_extensions()], cmdclass={"build_ext": BuildKernels})
