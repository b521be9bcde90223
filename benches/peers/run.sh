#!/usr/bin/env bash
# Builds and runs the peer harness on a GPU host, and prints `peer<TAB>case<TAB>value` lines for
# the file that CUSTRATA_PEERS names.
#
# Needs g++ and a CUDA toolkit (CUDA_HOME, or nvcc on the path). PYTHON must be able to find torch
# and the wheels librmm-cu13 and rapids-logger; a peer that it cannot find is skipped with a note.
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
  local name=$1
  shift
  g++ -std=c++20 -O2 -DNDEBUG -pthread -o "$build/$name" "$here/allocators.cpp" "$@" \
    -I"$cuda/include" -L"$cuda/lib64" -L"$cuda/lib64/stubs" -Wl,-rpath,"$cuda/lib64" -lcudart -lcuda >&2
}

compile driver &
if torch=$(package torch); then
  compile pytorch -DPEER_PYTORCH -I"$torch/include" -L"$torch/lib" -Wl,-rpath,"$torch/lib" -lc10 -lc10_cuda &
fi
if rmm=$(package librmm) && logger=$(package rapids_logger); then
  compile rmm -DPEER_RMM -I"$rmm/include" -I"$rmm/include/rapids" -I"$logger/include" \
    -L"$rmm/lib64" -L"$logger/lib64" -Wl,-rpath,"$rmm/lib64:$logger/lib64" -Wl,--no-as-needed -lrmm -lrapids_logger &
fi
wait

measure() {
  if [ ! -x "$build/$1" ]; then
    echo "note: $2 is skipped, as it is not installed or did not build" >&2
    return
  fi
  "$build/$1" "$2" "$here"/../traces/*.trace || echo "note: $2 stopped early" >&2
}

measure driver driver
measure rmm rmm
PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False measure pytorch pytorch
PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True measure pytorch pytorch-expandable
if [ -n "${torch:-}" ]; then
  "${PYTHON:-python3}" "$here/torch_update.py"
fi
