# docker build -t geminga .
# docker run -v geminga:/var/lib/geminga -p 127.0.0.1:6640:6640 -p 127.0.0.1:6650:6650 \
#   -p 127.0.0.1:9092:9092 -p 127.0.0.1:5672:5672 -p 127.0.0.1:8080:8080 \
#   -e GEMINGA_ALLOW_UNAUTHENTICATED=true -e GEMINGA_KAFKA_ADVERTISE=127.0.0.1:9092 geminga
#
# To use a binary that you have built for Debian 12, put it at DIR/out/bin/geminga, and add --build-context build=DIR.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /out && strip /out/bin/geminga

FROM debian:bookworm-slim
# The authorities are for object stores, etcd and other clusters.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --no-create-home geminga \
 && install -d -o geminga -g geminga -m 700 /var/lib/geminga
COPY --from=build /out/bin/geminga /usr/local/bin/
USER 10001:10001
# It does not start on this address without authentication, unless it is told to.
ENV GEMINGA_BIND=0.0.0.0 GEMINGA_DEFAULT_DATA_DIR=/var/lib/geminga
VOLUME /var/lib/geminga
EXPOSE 6640 6650 9092 5672 8080
ENTRYPOINT ["geminga"]
CMD ["serve"]
