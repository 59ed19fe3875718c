"""Builds the stand-in for CUDA, for the GPU wheel of MXNet that this Python has.

    python tests/cuda_host/build.py FOLDER

With FOLDER on LD_LIBRARY_PATH, MXNet then runs without a GPU. stand_in/stand_in.h has the details.
"""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).resolve().parent
#: Has the declarations of the cuDNN functions that gluon_mp calls.
INCLUDE = HERE.parents[1] / "gluon_mp/_native/cudnn/src"
COMPILER = shlex.split(os.environ.get("CXX", "g++"))
#: The libraries and functions to replace: all of CUDA but NVRTC, which needs no GPU.
LIBRARY = re.compile(r"\[(lib(?:cu|nccl|nvTools)\S*)\]")
FUNCTION = re.compile(r" ((?:_*cu|nccl|nvtx)\w+)(?:@(\S+))?$", re.MULTILINE)


def default_definition(name):
    """C code for a function that succeeds and does nothing. One in stand_in/ overrides it."""
    if "Create" in name:
        body = "(void** object) { *object = calloc(1, 256); return 0; }"
    elif re.search("Forward|Backward|[gG]emm|AddTensor|nccl", name):
        body = f'() {{ stand_in_log("{name}"); return 0; }}'
    else:
        body = "() { return 0; }"
    return f"__attribute__((weak)) int {name}{body}"


def build(mxnet, folder):
    """Compiles one library, and links to it under the name of each library that `mxnet` needs."""
    functions = FUNCTION.findall(subprocess.check_output(["nm", "-Du", mxnet], text=True))
    versions = defaultdict(list)
    for name, version in functions:
        if version:
            versions[version].append(name)
    folder.mkdir(parents=True, exist_ok=True)
    script, defaults, library = (folder / x for x in ("versions", "defaults.c", "libstand_in.so"))
    script.write_text("".join(f"{v} {{ {'; '.join(names)}; }};\n" for v, names in versions.items()))
    lines = ["#include <stdlib.h>", "void stand_in_log(const char*, ...);"]
    defaults.write_text("\n".join(lines + [default_definition(name) for name, _ in functions]))
    flags = ["-O2", "-Wall", "-mf16c", "-fPIC", "-shared", f"-I{INCLUDE}"]
    sources = [*sorted(HERE.glob("stand_in/*.cc")), "-x", "c", defaults]
    command = [*COMPILER, *flags, f"-Wl,--version-script={script}", *sources, "-o", library]
    subprocess.run(command, check=True)
    for name in LIBRARY.findall(subprocess.check_output(["readelf", "-d", mxnet], text=True)):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(library.name)


if __name__ == "__main__":
    package = Path(importlib.util.find_spec("mxnet").origin).parent
    build(package / "libmxnet.so", Path(sys.argv[1]))
