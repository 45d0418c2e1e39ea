# Prefect, PostgreSQL, an S3 server and a worker, on one machine. See docs/infrastructure.md.
name: ratchet

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ratchet
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?Set it in infra/.env}

x-ratchet: &ratchet
  build: {context: .., dockerfile: infra/Dockerfile, args: {EXTRAS: "${RATCHET_EXTRAS:-}"}}
  init: true

x-client: &client
  <<: *s3-keys
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ENDPOINT_URL: http://s3:8333
  PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?Set it in infra/.env}
  PREFECT_API_URL: http://prefect:4200/api

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_DB: prefect
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set it in infra/.env}
      POSTGRES_USER: prefect
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      # Over TCP: while it sets itself up, a temporary server answers on the socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, prefect]
      interval: 5s
      retries: 24

  prefect:
    image: prefecthq/prefect:3.9.8-python3.11
    restart: unless-stopped
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      DO_NOT_TRACK: "1"
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?Set it in infra/.env}
      # Else a restart of the server crashes healthy runs that have a concurrency limit.
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
      PREFECT_SERVER_DATABASE_DRIVER: postgresql+asyncpg
      PREFECT_SERVER_DATABASE_HOST: postgres
      PREFECT_SERVER_DATABASE_NAME: prefect
      PREFECT_SERVER_DATABASE_PASSWORD: ${POSTGRES_PASSWORD:?Set it in infra/.env}
      PREFECT_SERVER_DATABASE_PORT: "5432"
      PREFECT_SERVER_DATABASE_USER: prefect
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:${PREFECT_PORT:-4200}/api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
    ports: ["127.0.0.1:${PREFECT_PORT:-4200}:4200"]
    volumes: [prefect:/root/.prefect]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      retries: 36

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 gateway asks for keys, so the other parts stay on the container's loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -volume.preStopSeconds=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment: *s3-keys
    ports: ["127.0.0.1:${S3_PORT:-8333}:8333"]
    volumes: [s3:/data]
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=/dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      retries: 24

  # Makes the bucket, the work pool and the deployments, and exits. It can be run again.
  setup:
    <<: *ratchet
    command:
      - sh
      - -ec
      - |
        python -c "import s3fs; s3fs.S3FileSystem().makedirs('ratchet', exist_ok=True)"
        prefect work-pool inspect ratchet >/dev/null 2>&1 || prefect work-pool create ratchet --type process
        ratchet deploy --pool ratchet --store s3://ratchet/runs
    environment: *client
    depends_on:
      prefect: {condition: service_healthy}
      s3: {condition: service_healthy}

  worker:
    <<: *ratchet
    restart: unless-stopped
    command: [prefect, worker, start, --pool, ratchet, --install-policy, never]
    environment:
      <<: *client
      # Passed on if they are set.
      HF_TOKEN:
      MLFLOW_EXPERIMENT_NAME:
      MLFLOW_TRACKING_PASSWORD:
      MLFLOW_TRACKING_TOKEN:
      MLFLOW_TRACKING_URI:
      MLFLOW_TRACKING_USERNAME:
      WANDB_API_KEY:
      WANDB_BASE_URL:
      WANDB_ENTITY:
      WANDB_PROJECT:
    volumes:
      - cache:/home/ratchet/.cache
      - ${RATCHET_INPUTS:-../recipes}:/inputs:ro
    stop_grace_period: 45s
    depends_on:
      setup: {condition: service_completed_successfully}

volumes:
  cache:
  postgres:
  prefect:
  s3:
