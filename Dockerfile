# The runtime's C library must be no older than the builder's.
ARG BUILD_IMAGE=docker.io/library/rust:1.95-slim-bookworm
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian12:nonroot

FROM ${BUILD_IMAGE} AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential cmake \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked --bin tagway \
    && install -D target/release/tagway /out/tagway \
    && mkdir /out/state

FROM ${RUNTIME_IMAGE}
COPY --from=build /out/tagway /usr/local/bin/tagway
COPY --from=build --chown=65532:65532 /out/state /var/lib/tagway
# A number, so that an orchestrator can tell that it is not root.
USER 65532:65532
ENV TAGWAY_STATE_DIR=/var/lib/tagway
VOLUME /var/lib/tagway
# The admin listener stays on the container's loopback. To reach it from outside, set
# TAGWAY_ADMIN=0.0.0.0:9900 and TAGWAY_ADMIN_TOKEN. The health check follows TAGWAY_ADMIN.
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=3s --start-period=10s \
    CMD ["/usr/local/bin/tagway", "status", "--ready"]
ENTRYPOINT ["/usr/local/bin/tagway"]
CMD ["run"]
