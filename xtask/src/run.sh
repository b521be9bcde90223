#!/usr/bin/env bash
# Runs custrata on this machine's GPU.
#   run [test [FILTER]...]    the Rust tests; JOBS=N runs N modules at once
#   run sanitize [FILTER]...  the same and k-means, under compute-sanitizer
#   run python [OPTION]...    the Python tests, with these options for pytest
#   run soak [OPTION]...      five minutes of 16 threads through every tier
#   run peers                 measures the other allocators (see benches/peers/run.sh)
#   run bench [SUITE]...      the Rust benchmarks, beside the peers if they were measured
#   run bench-python [NAME]... [OPTION]...
#                             the PyTorch and Dask benchmarks, or some of them with these options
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

# Goes on past a benchmark that fails, so that a single run gives every other figure.
python_benchmarks() {
  local all=(compiled dask_spill load offload read_scan train) chosen=() failed=() name start
  while [[ $# -gt 0 && $1 != -* ]]; do
    chosen+=("${1%.py}")
    [[ " ${all[*]} " = *" ${1%.py} "* ]] || {
      echo "error: there is no benchmark $1; choose from ${all[*]}" >&2
      return 2
    }
    shift
  done
  [ ${#chosen[@]} -gt 0 ] || chosen=("${all[@]}")
  for name in "${chosen[@]}"; do
    start=$SECONDS
    "$PYTHON" -u "benches/python/$name.py" "$@" || failed+=("$name")
    echo "$name took $((SECONDS - start))s"
  done
  [ ${#failed[@]} -eq 0 ] || echo "error: these benchmarks failed: ${failed[*]}" >&2
  return $((${#failed[@]} > 0))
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
    python_benchmarks "$@"
    ;;
  *)
    sed -n '2,10s/^# \?//p' "$CUSTRATA_PACK/run" >&2
    exit 2
    ;;
esac
