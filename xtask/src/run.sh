#!/usr/bin/env bash
# Runs custrata on this machine's GPU.
#   run [test [FILTER]...]    the tests
#   run sanitize [FILTER]...  the tests and k-means under compute-sanitizer
#   run peers                 measures the other allocators (see benches/peers/run.sh)
#   run bench [SUITE]...      the benchmarks, beside the peers if they were measured
set -u
cd "$(dirname "$0")" || exit
export CUSTRATA_PACK=$PWD
task=${1:-test}
shift

each_test() {
  local status=0 tests
  for tests in tests/*.gz; do
    tests=${tests%.gz}
    echo "== $tests"
    gunzip --keep --force "$tests.gz" && chmod +x "$tests" &&
      "${wrapper[@]}" "$tests" --ignored --test-threads 1 --nocapture "$@" || status=1
    rm -f "$tests"
  done
  return $status
}

case $task in
  test)
    ./custrata info --driver cuda > /dev/null || exit
    wrapper=()
    each_test "$@"
    ;;
  sanitize)
    # Tests provoke errors from the driver on purpose; what matters here is memory.
    wrapper=(compute-sanitizer --error-exitcode 1 --report-api-errors no)
    compute-sanitizer --error-exitcode 1 --leak-check full examples/kmeans --driver cuda &&
      each_test --skip faulting "$@"
    ;;
  peers)
    benches/peers/run.sh > peers.tsv && cat peers.tsv
    ;;
  bench)
    CUSTRATA_PEERS=$PWD/peers.tsv CRITERION_HOME=$PWD/criterion benches/targets "$@"
    ;;
  *)
    sed -n '2,6s/^# \?//p' "$CUSTRATA_PACK/run" >&2
    exit 2
    ;;
esac
