# Each target installs what it needs, given Debian or Ubuntu on x86-64 with Rust and Go.

.PHONY: build demo dist test test-all bench fuzz check setup
.NOTPARALLEL:

build:
	cargo build --release

# The same faulty pods under the stock shim and under cgward, on a virtual node.
demo: setup
	@integration/demo.sh

# Tarballs, packages and images in dist/. ARCHES=amd64 leaves out arm64.
dist:
	packaging/dist.sh $(ARCHES)

test: setup
	integration/test.sh

# Every scenario on every node, at full length, and the CRI conformance suite. It goes on where an
# earlier run of the same build stopped. SHARD=2/4 runs a quarter of it, and OUTCOMES=FILE keeps
# the outcomes where another machine can go on with them.
test-all: setup
	integration/test.sh --long --resume $(if $(SHARD),--shard $(SHARD)) $(if $(OUTCOMES),--outcomes $(OUTCOMES))

# cgward against the stock shims: see docs/performance.md.
bench: setup
	./lab bench --stop

# Each fuzz target for ten minutes.
fuzz: setup
	fuzz/run.sh

# All that needs no guest.
check: setup
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --features cgward-fuzz/libfuzzer -- -D warnings
	find . -name target -prune -o -name '*.sh' -print | xargs shellcheck lab .ci/run deploy/kubectl-cgward
	cargo test --locked --workspace

setup:
	@integration/setup.sh
