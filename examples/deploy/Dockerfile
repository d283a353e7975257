# A worker for the quick start. Build it from the repository's root:
#     docker build -f examples/deploy/Dockerfile -t kubemq-celery-example .
FROM python:3.13-slim

COPY packages /packages
RUN pip install --no-cache-dir /packages/common "/packages/transport[metrics]" /packages/result-backend

WORKDIR /app
COPY examples/quickstart/tasks.py examples/quickstart/send.py ./
USER 65534
CMD ["celery", "-A", "tasks", "worker", "--concurrency=2", "--loglevel=info"]
