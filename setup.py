"""Builds the native core, once for each instruction set. All metadata is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("gluon_mp/_native/src")
# The loader picks one of these libraries when it runs, by what the CPU has.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS = {
    "avx512": [*AVX2, "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512bf16"],
    "avx2": AVX2,
    "sse2": ["-Wno-psabi"],
}
FLAGS = [
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-fopenmp",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-Wall",
]


def installed_file(distribution: str, suffix: str) -> Path:
    for file in metadata.files(distribution) or []:
        if file.as_posix().endswith(suffix):
            return Path(str(file.locate())).resolve()
    raise FileNotFoundError(f"{distribution} has no {suffix}")


class BuildNative(build_ext):
    """Compiles plain shared libraries, and lets the install go on where that is impossible."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        try:
            self.compile_library(ext)
        except (OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError) as error:
            if os.environ.get("GLUON_MP_REQUIRE_NATIVE"):
                raise
            print(f"gluon_mp: installing without the native core: {error}", file=sys.stderr)

    def compile_library(self, ext: Extension) -> None:
        include = installed_file("onednn-devel-cpu-gomp", "include/dnnl.hpp").parent
        onednn = installed_file("onednn-cpu-gomp", "libdnnl.so.3")
        compiler = shlex.split(os.environ.get("CXX", "g++"))
        compiler += FLAGS + ext.extra_compile_args + shlex.split(os.environ.get("CXXFLAGS", ""))

        def compile_file(source: str) -> str:
            target = Path(self.build_temp, ext.name, Path(source).relative_to(SOURCE))
            target = target.with_suffix(".o")
            changed = max(os.path.getmtime(path) for path in [source, *ext.depends])
            if self.force or not target.exists() or target.stat().st_mtime < changed:
                target.parent.mkdir(parents=True, exist_ok=True)
                paths = [f"-I{SOURCE}", "-isystem", str(include)]
                subprocess.run([*compiler, *paths, "-c", source, "-o", str(target)], check=True)
            return str(target)

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            objects = list(pool.map(compile_file, ext.sources))
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([*compiler, "-shared", *objects, str(onednn), "-o", library], check=True)


setup(
    cmdclass={"build_ext": BuildNative},
    ext_modules=[
        Extension(
            f"gluon_mp._native.libgluon_mp_{name}",
            sources=sorted(map(str, SOURCE.rglob("*.cc"))),
            depends=sorted(map(str, SOURCE.rglob("*.h"))),
            extra_compile_args=flags,
            optional=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
        if name == os.environ.get("GLUON_MP_ISA", name)
    ],
)
