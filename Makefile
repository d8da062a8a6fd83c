export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test chaos lint bench package dist test-image schema semver build-tools test-tools

# The proxy with sample apps. Needs no Consul.
demo: build-tools
	cargo run --locked --profile demo -- demo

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
	cargo deny --locked check licenses bans sources
	actionlint
	shellcheck deploy/debian/* scripts/* .ci/run fuzz/run
	cd proxy/dashboard && npm ci --ignore-scripts --no-audit --no-fund && npm run --silent lint
	cd benches && ruff check && ruff format --check && mypy --strict compare && python3 -B -m unittest
	ruff check --config benches/ruff.toml tests && ruff format --check --config benches/ruff.toml tests

# tagway beside nginx, HAProxy, Traefik and Caddy, into target/bench; then the microbenchmarks.
# COMPARE holds options for the comparison: see python3 -m benches.compare --help
bench: build-tools
	@scripts/install-bench-tools
	cargo build --release --locked
	python3 -B -m benches.compare --tagway $(CARGO_TARGET_DIR)/release/tagway $(COMPARE)
	cargo bench --locked --profile quick --bench routing --bench discovery

# The profile of the binary that is packaged.
PROFILE ?= release
CARGO_TARGET_DIR ?= target
BINARY = $(CARGO_TARGET_DIR)/$(PROFILE:dev=debug)/tagway

# A Debian package, in target/debian. MAINTAINER defaults to your name and address in git.
package: build-tools
	cargo build --locked --profile $(PROFILE)
	scripts/package $(BINARY) $(CARGO_TARGET_DIR)/debian

# A tarball and its checksum, in target/tarball.
dist: build-tools
	cargo build --locked --profile $(PROFILE)
	scripts/dist $(BINARY) $(CARGO_TARGET_DIR)/tarball

# Builds the Dockerfile and runs the result, with no container engine. Needs root. Not part of CI.
test-image:
	scripts/test-image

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
