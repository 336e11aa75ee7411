# A replicated cluster of three brokers on one Docker host. From the repository's root:
#
#   install -d -m 700 ~/.config/geminga
#   openssl rand -hex 32 > ~/.config/geminga/peer-secret && chmod 644 ~/.config/geminga/peer-secret
#   docker compose -f deploy/compose.yml up --build --wait
#   echo hello | docker compose -f deploy/compose.yml exec -T broker-1 geminga produce demo
#   docker compose -f deploy/compose.yml kill broker-1
#   docker compose -f deploy/compose.yml exec broker-2 geminga consume demo --from earliest --count 1
#
# Compose mounts the secret with its mode unchanged, and the brokers run as user 10001. So the file is readable, and
# its directory keeps the host's other users out.
#
# The brokers send clients to each other's names, so a client must be on the network geminga_default. The console is at
# http://127.0.0.1:8080/console/. Clients need no credentials: see docs/security.md before you publish another port.
name: geminga

x-broker: &broker
  build: ..
  command:
    - serve
    - --peers=broker-1:6660,broker-2:6660,broker-3:6660
    - --peer-secret=/run/secrets/peer-secret
    - --allow-unauthenticated=true
  # A broker that has been removed from the cluster exits with 0, and stays stopped.
  restart: on-failure
  # On SIGTERM, a broker hands its shards over before it exits.
  stop_grace_period: 1m
  secrets: [peer-secret]
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits:
    nofile: 1048576
  healthcheck:
    # The image has no curl.
    test:
      - CMD
      - bash
      - -c
      - >-
        exec 3<>/dev/tcp/127.0.0.1/8080 &&
        printf 'GET /admin/v2/brokers/ready HTTP/1.1\r\nHost: localhost\r\n\r\n' >&3 &&
        read -r _ status _ <&3 && [ "$$status" = 200 ]
    interval: 5s
    timeout: 5s
    start_period: 5m

# No broker depends on another, since none is ready until the others have started.
services:
  broker-1:
    <<: *broker
    environment: {GEMINGA_ADVERTISE: broker-1}
    volumes: ["data-1:/var/lib/geminga"]
    ports: ["127.0.0.1:8080:8080"]
  broker-2:
    <<: *broker
    environment: {GEMINGA_ADVERTISE: broker-2}
    volumes: ["data-2:/var/lib/geminga"]
    ports: ["127.0.0.1:8081:8080"]
  broker-3:
    <<: *broker
    environment: {GEMINGA_ADVERTISE: broker-3}
    volumes: ["data-3:/var/lib/geminga"]
    ports: ["127.0.0.1:8082:8080"]

volumes:
  data-1:
  data-2:
  data-3:

secrets:
  peer-secret:
    # It is outside the repository, so that it reaches neither a commit nor the build.
    file: ~/.config/geminga/peer-secret
