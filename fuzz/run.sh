#!/bin/sh
# run.sh [SECONDS [TARGET...]]: fuzzes each target in turn, for ten minutes unless told.
set -eu
cd "$(dirname "$0")/.."
seconds=${1:-600}
[ $# -eq 0 ] || shift
[ $# -gt 0 ] || set -- spec requests kernel files containerd nri

# Coverage alone, which stable Rust offers: the parsers have no unsafe code for a sanitizer to watch.
flags='-Cpasses=sancov-module'
for option in level=4 inline-8bit-counters pc-table trace-compares; do
    flags="$flags -Cllvm-args=-sanitizer-coverage-$option"
done
triple=$(rustc --print host-tuple)
RUSTFLAGS=$flags cargo build --locked --profile lab --target "$triple" --target-dir target/fuzz \
    --package cgward-fuzz --features libfuzzer

for target; do
    corpus=target/fuzz/corpus/$target
    mkdir -p "$corpus"
    CGWARD_FUZZ_TARGET=$target "target/fuzz/$triple/lab/cgward-fuzz" -max_total_time="$seconds" \
        -timeout=10 -verbosity=0 -print_final_stats=1 -artifact_prefix="fuzz/seeds/$target/" \
        "$corpus" "fuzz/seeds/$target"
done
