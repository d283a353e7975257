import os
from collections import Counter

from celery import Celery

url = os.environ.get("KUBEMQ_URL", "kubemq://localhost:50000")
app = Celery("tasks", broker=url, backend=url)
app.conf.task_default_queue = "words"


@app.task
def split(line):
    return line.lower().split()


@app.task
def count(words):
    return Counter(words)


@app.task
def merge(counts):
    return sum(map(Counter, counts), Counter())


@app.task
def top(counts, n):
    return Counter(counts).most_common(n)
