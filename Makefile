export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test chaos lint bench package schema semver build-tools test-tools

# The proxy with sample apps. Needs no Consul.
demo: build-tools
	cargo run --locked -- demo

test: build-tools test-tools
	cargo test --locked

# The simulation of the control plane, for many seeds: see docs/simulation.md.
SEEDS ?= 10000
chaos: build-tools
	CHAOS_SEEDS=$(SEEDS) cargo test --locked --profile quick --package tagway-proxy --lib -- --nocapture simulation::

lint: build-tools
	@scripts/install-lint-tools
	cargo fmt --all --check
	cargo clippy --locked --all-targets -- -D warnings
	shellcheck deploy/debian/* scripts/* .ci/run fuzz/run
	cd proxy/dashboard && npm ci --ignore-scripts --no-audit --no-fund && npm run --silent lint
	cd benches && ruff check && ruff format --check && mypy --strict compare && python3 -B -m unittest

# tagway beside nginx, HAProxy, Traefik and Caddy, into target/bench; then the microbenchmarks.
# COMPARE holds options for the comparison: see python3 -m benches.compare --help
bench: build-tools
	@scripts/install-bench-tools
	cargo build --release --locked
	python3 -B -m benches.compare --tagway $(CARGO_TARGET_DIR)/release/tagway $(COMPARE)
	cargo bench --locked --profile quick --bench routing --bench discovery

# A Debian package, in target/debian.
PROFILE ?= release
CARGO_TARGET_DIR ?= target
package: build-tools
	cargo build --locked --profile $(PROFILE)
	scripts/package $(CARGO_TARGET_DIR)/$(PROFILE:dev=debug)/tagway $(CARGO_TARGET_DIR)/debian

# Run it after a change to the config's keys.
schema: build-tools
	cargo run --locked -- schema >deploy/tagway.schema.json

# The three libraries' API against that of the release. Not part of CI: it builds both versions.
semver: build-tools
	@scripts/install-semver-tools
	cargo semver-checks --baseline-rev 33ca78b --release-type minor \
		--package tagway-config --package tagway-discovery --package tagway-proxy

# Pingora builds C libraries, one of them with cmake.
build-tools:
	@command -v cargo >/dev/null || { echo "tagway needs Rust: see https://rustup.rs" >&2; exit 1; }
	@scripts/install-packages cc c++ cmake

test-tools:
	@scripts/install-test-tools
