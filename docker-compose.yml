# docs/deployment.md says how to use this.
name: bootstrap-broker

x-broker: &broker
  build: .
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  broker:
    <<: *broker
    restart: unless-stopped
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      BROKER_DATABASE: postgresql://broker@postgres/broker
      # Apart from the URL, so that it needs no escaping.
      PGPASSWORD: &password ${POSTGRES_PASSWORD:?put a long random one in .env}
      # Empty on Compute Engine, where the VM's service account is used.
      GOOGLE_APPLICATION_CREDENTIALS: ${GOOGLE_CREDENTIALS_FILE:+/etc/google-credentials.json}
    volumes:
      - type: bind
        source: ./broker.toml
        target: /var/lib/broker/broker.toml
        read_only: true
        bind: {create_host_path: false}
      - type: bind
        source: ${GOOGLE_CREDENTIALS_FILE:-/dev/null}
        target: /etc/google-credentials.json
        read_only: true
        bind: {create_host_path: false}
    # Tokens would cross the network in the clear, so widen this only once TLS is on.
    ports: ["127.0.0.1:8080:8080"]

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: broker
      POSTGRES_PASSWORD: *password
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, which stays closed while the image makes a new database.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=broker]
      interval: 2s
      retries: 30

  demo:
    <<: *broker
    profiles: [demo]
    command: [demo, --host, 0.0.0.0, --port, "8081"]
    environment:
      BROKER_PORT: "8081" # for the health check
    ports: ["127.0.0.1:8081:8081"]

volumes:
  postgres:
