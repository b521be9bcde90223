#!/usr/bin/env bash
# Builds and runs the peer harness on a GPU host, and prints `peer<TAB>case<TAB>value` lines for
# the file that CUSTRATA_PEERS names.
#
# Needs g++ and a CUDA toolkit (CUDA_HOME, or nvcc on the path). PYTHON must be able to find torch
# and the wheels librmm-cu13, rapids-logger and nvidia-libnvcomp-cu13; a peer that it cannot find
# is skipped with a note. nvCOMP also needs CUSTRATA_TEST_DATA, as ../samples.py says.
set -uo pipefail
here=$(cd "$(dirname "$0")" && pwd)
cuda=${CUDA_HOME:-$(dirname "$(dirname "$(readlink -f "$(command -v nvcc)")")")}
build=$(mktemp -d)
trap 'rm -rf "$build"' EXIT

package() {
  "${PYTHON:-python3}" -c 'import importlib.util as u, sys
print(u.find_spec(sys.argv[1]).submodule_search_locations[0])' "$1" 2> /dev/null
}

compile() {
  local name=$1 source=$2
  shift 2
  g++ -std=c++20 -O2 -DNDEBUG -pthread -o "$build/$name" "$here/$source.cpp" "$@" \
    -I"$cuda/include" -L"$cuda/lib64" -L"$cuda/lib64/stubs" -Wl,-rpath,"$cuda/lib64" -lcudart -lcuda >&2
}

if torch=$(package torch); then
  compile pytorch allocators -DPEER_PYTORCH -I"$torch/include" -L"$torch/lib" -Wl,-rpath,"$torch/lib" -lc10 -lc10_cuda &
fi
if rmm=$(package librmm) && logger=$(package rapids_logger); then
  compile rmm allocators -DPEER_RMM -I"$rmm/include" -I"$rmm/include/rapids" -I"$logger/include" \
    -L"$rmm/lib64" -L"$logger/lib64" -Wl,-rpath,"$rmm/lib64:$logger/lib64" -Wl,--no-as-needed -lrmm -lrapids_logger &
fi
if nvcomp=$(package nvidia.libnvcomp); then
  compile nvcomp nvcomp -I"$nvcomp/include" -L"$nvcomp/lib64" -Wl,-rpath,"$nvcomp/lib64" -l:libnvcomp.so.6 &
fi

measure() {
  if [ ! -x "$build/$1" ]; then
    echo "note: $2 is skipped, as it is not installed or did not build" >&2
    return
  fi
  "$build/$1" "$2" "$here"/../traces/*.trace || echo "note: $2 stopped early" >&2
  echo "note: $2 was done after $SECONDS s" >&2
}

# The driver's pool is never the fastest peer, so it can run while the others compile.
compile driver allocators
measure driver driver
wait
measure rmm rmm
PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False measure pytorch pytorch
PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True measure pytorch pytorch-expandable
if [ -x "$build/nvcomp" ] && [ -n "${CUSTRATA_TEST_DATA:-}" ]; then
  "$build/nvcomp" "$CUSTRATA_TEST_DATA/weights.bf16" || echo "note: nvcomp stopped early" >&2
else
  echo "note: nvcomp is skipped, as it is not installed, did not build, or has no data" >&2
fi
if [ -n "${torch:-}" ]; then
  "${PYTHON:-python3}" "$here/torch_update.py"
fi
