#!/bin/sh
# Runs the lab's scenarios, with these arguments, and `make check` beside them. An emulated guest
# keeps only one core busy, and the checks take what is left.
set -eu
cd "$(dirname "$0")/.."

# Before the checks take cargo's lock, which `./lab` would then wait for.
cargo build --locked --package cgward-lab
target=${CARGO_TARGET_DIR:-target}
log=$target/check.log
echo "test: make check is running beside the scenarios, into $log"
nice -n 19 make check >"$log" 2>&1 &
checks=$!
trap 'kill $checks; exit 130' INT TERM

status=0
case " $* " in *' --long '*) length=--long ;; *) length= ;; esac
"$target/debug/cgward-lab" config-dump --release $length || status=$?
"$target/debug/cgward-lab" run --release --stop "$@" || status=$?
if wait $checks; then
    awk '/^test result/ { n += $4 } END { print "make check passed, with " n " tests" }' "$log"
else
    cat "$log"
    echo 'make check failed'
    status=1
fi
exit $status
