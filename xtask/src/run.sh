#!/usr/bin/env bash
# Runs custrata on this machine's GPU.
#   run [test [FILTER]...]    the Rust tests; JOBS=N runs N modules at once
#   run sanitize [FILTER]...  the same and k-means, under compute-sanitizer
#   run python [OPTION]...    the Python tests, with these options for pytest
#   run soak [OPTION]...      five minutes of 16 threads through every tier
#   run peers                 measures the other allocators (see benches/peers/run.sh)
#   run bench [SUITE]...      the Rust benchmarks, beside the peers if they were measured
#   run bench-python          the PyTorch and Dask benchmarks
set -u
cd "$(dirname "$0")" || exit
export CUSTRATA_PACK=$PWD PYTHON=${PYTHON:-python3} wrapper=
# For cuBLAS.
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${CUDA_HOME:-/usr/local/cuda}/lib64
task=${1:-test}
shift
[ -x custrata ] || tar -xJf contents.tar.xz || exit

# Prints a line for each top-level module: its program, and then its tests that match.
modules() {
  local program
  for program in tests/*; do
    "$program" --ignored --list "$@" | sed -n 's/: test$//p' | awk -F:: -v program="$program" '
      { module = NF > 2 || $2 !~ /^(real)?$/ ? $1 : ""; tests[module] = tests[module] " " $0 }
      END { for (module in tests) print program tests[module] }'
  done
}

# One test at a time in a process: they share its context, and some stall it.
run_module() {
  local output status
  output=$($wrapper "$@" --exact --ignored --test-threads 1 --nocapture 2>&1)
  status=$?
  printf '== %s\n%s\n' "$1" "$output"
  return $((status != 0))
}

each_test() {
  export -f run_module
  modules "$@" | xargs -r -L 1 -P "${JOBS:-1}" bash -c 'run_module "$@"' run_module
}

install_wheel() {
  [ -d site ] || "$PYTHON" -m pip install --quiet --no-index --no-deps --target site ./*.whl || exit
  export PYTHONPATH=$PWD/site${PYTHONPATH:+:$PYTHONPATH}
}

case $task in
  test)
    ./custrata info --driver cuda > /dev/null && each_test "$@"
    ;;
  sanitize)
    # Tests provoke errors from the driver on purpose; what matters there is memory.
    wrapper='compute-sanitizer --error-exitcode 1 --report-api-errors no'
    compute-sanitizer --error-exitcode 1 --leak-check full examples/kmeans --driver cuda &&
      each_test --skip faulting "$@"
    ;;
  python)
    install_wheel
    cd crates/custrata-python && "$PYTHON" -m pytest --driver cuda "$@"
    ;;
  soak)
    examples/soak --driver cuda "$@"
    ;;
  peers)
    benches/peers/run.sh > peers.tsv && cat peers.tsv
    ;;
  bench)
    CUSTRATA_PEERS=$PWD/peers.tsv CRITERION_HOME=$PWD/criterion benches/targets "$@"
    ;;
  bench-python)
    install_wheel
    for benchmark in benches/python/[!_]*.py; do "$PYTHON" "$benchmark" || exit; done
    ;;
  *)
    sed -n '2,9s/^# \?//p' "$CUSTRATA_PACK/run" >&2
    exit 2
    ;;
esac
