#!/usr/bin/env bash
# Links against the symbols of glibc 2.28, which zig knows, whatever this machine has.
#
# The module throws exceptions into PyTorch and passes it strings, so it must share GCC's C++
# library and unwinder with it. Given their `-l` flags, zig would link in LLVM's instead.
set -euo pipefail
arguments=()
for argument; do
  case $argument in
    -lstdc++) arguments+=("$(c++ -print-file-name=libstdc++.so.6)") ;;
    -lgcc_s) arguments+=("$(c++ -print-file-name=libgcc_s.so.1)") ;;
    *) arguments+=("$argument") ;;
  esac
done
exec "$ZIG_PYTHON" -m ziglang cc -target "$(uname -m)-linux-gnu.2.28" "${arguments[@]}"
