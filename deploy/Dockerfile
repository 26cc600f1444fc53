# Build from the repository root: docker build -f deploy/Dockerfile -t memprof:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path memprof --root /usr/local

FROM debian:bookworm-slim
COPY --from=build /usr/local/bin/memprof /usr/local/bin/
EXPOSE 9477
ENTRYPOINT ["memprof"]
CMD ["agent", "--listen", "0.0.0.0:9477"]
