#!/bin/sh
# Runs an AVX-512 build's tests on a CPU that has only AVX2.
#
#     tools/test_emulated.sh PYTHON avx512_core|avx512_bf16 [PYTEST ARGUMENTS]
#
# The build's own header is compiled for AVX2, over tests/native/emulated/immintrin.h, and loaded in
# place of the AVX2 build. That checks its arithmetic, lane orders, masks and tiles; not its speed.
set -eu
python=$1 isa=$2
shift 2
build=build/emulated-$isa

export CXXFLAGS="-O1 -w -mno-avx512f -ffp-contract=off -Itests/native/emulated"
GLUON_MP_ISA=$isa GLUON_MP_REQUIRE_NATIVE=1 \
    "$python" setup.py --quiet build_ext --build-temp "$build/objects" --build-lib "$build"
mv "$build/gluon_mp/_native/libgluon_mp_$isa.so" "$build/libgluon_mp_avx2.so"

[ $# -gt 0 ] || set -- -m native -k "not onednn"
[ "$isa" = avx512_bf16 ] && export GLUON_MP_ENGINE=paired
GLUON_MP_ISA=avx2 GLUON_MP_LIBRARY_DIR=$PWD/$build "$python" -m pytest -q "$@"
