"""Celery's calls block, so the routes that make them are plain functions, which FastAPI runs in
threads. Waiting for a result needs no thread."""

from uuid import UUID

from celery.exceptions import TimeoutError
from fastapi import FastAPI, HTTPException
from tasks import digest

from kubemq_celery_backend import aget

app = FastAPI()


@app.post("/jobs", status_code=202)
def start(text: str):
    return {"id": digest.delay(text).id}


@app.get("/jobs/{job_id}")
def status(job_id: UUID):
    job = digest.AsyncResult(str(job_id))
    state = job.state
    return {"state": state, "result": job.result if state == "SUCCESS" else None}


@app.get("/jobs/{job_id}/result")
async def result(job_id: UUID):
    try:
        return {"result": await aget(digest.AsyncResult(str(job_id)), timeout=30)}
    except TimeoutError:
        raise HTTPException(504, "The job has not ended yet") from None
