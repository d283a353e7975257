# KubeMQ, a worker and two beats for the quick start. Checked with `docker compose config`; not run in
# Docker.

x-app: &app
  build:
    context: ../..
    dockerfile: examples/deploy/Dockerfile
  environment:
    KUBEMQ_URL: kubemq://kubemq:50000

services:
  kubemq:
    image: kubemq/kubemq-community:latest
    # The server keeps its data under its host name, and starts empty under a new one.
    hostname: kubemq
    volumes: [store:/kubemq/store]
    # A new volume belongs to root, and the image's own user could not write to it.
    user: root
    # A server that is killed before it has stopped delays some tasks by minutes.
    stop_grace_period: 1m
    restart: unless-stopped
    environment:
      # In minutes. While a queue's channel is kept, tasks that aged out on it can be counted.
      STORE_MAX_PURGE_INACTIVE: "4320"
    ulimits:
      # Three for each channel.
      nofile: 65536
    ports:
      # The community server checks no token, so keep it off the network.
      - 127.0.0.1:50000:50000

  worker:
    <<: *app
    depends_on: [kubemq]
    # Time for running tasks to finish after SIGTERM.
    stop_grace_period: 1m
    healthcheck:
      test: [CMD, celery, -A, tasks, kubemq, doctor]
      interval: 30s
      timeout: 20s
      start_period: 30s

  # One sends, and the other takes over if that dies. They keep their state on the server.
  beat:
    <<: *app
    depends_on: [kubemq]
    restart: unless-stopped
    deploy:
      replicas: 2
    command: [celery, -A, tasks, beat, -S, kubemq, --loglevel=info]

  send:
    <<: *app
    profiles: [send]
    command: [python, send.py]
    depends_on:
      worker:
        condition: service_healthy

volumes:
  store:
