# One machine, with PostgreSQL and a volume for the blobs. See docs/server.md.
name: octavo

x-octavo: &octavo
  image: octavo:cpu
  build: {context: .., target: cpu}
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  volumes: ["blobs:/blobs"]
  depends_on:
    database: {condition: service_healthy}
  environment: &storage
    OCTAVO_DATABASE_URL: postgresql://octavo:${POSTGRES_PASSWORD:?set it to letters and digits}@database:5432/octavo
    OCTAVO_STORE_URL: /blobs

services:
  api:
    <<: *octavo
    command: [serve, --host, 0.0.0.0, --port, "8000", --no-worker]
    ports: ["8000:8000"]
    environment:
      <<: *storage
      OCTAVO_ADMIN_TOKEN: ${OCTAVO_ADMIN_TOKEN:?set it to 24 or more characters}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/readyz')"]
      start_period: 30s

  worker:
    <<: *octavo
    command: [worker]

  gpu-worker:
    <<: *octavo
    profiles: [gpu]
    image: octavo:gpu
    build: {context: .., target: gpu}
    command: [worker, --target, "${OCTAVO_TARGET:-gpu}"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  database:
    image: postgres:17
    restart: unless-stopped
    volumes: ["database:/var/lib/postgresql/data"]
    environment:
      POSTGRES_USER: octavo
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, octavo]
      interval: 3s

volumes:
  blobs:
  database:
