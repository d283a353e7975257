"""The shop's Celery tasks."""

from pathlib import Path

from .celery import app

REMINDER_DELAY_SECONDS = 3 * 86400


@app.task
def total(prices: list[int]) -> int:
    return sum(prices)


@app.task
def remind(order_id: str) -> str:
    return f"Order {order_id} is waiting for payment"


@app.task(autoretry_for=[FileNotFoundError], default_retry_delay=600, max_retries=2)
def read_statement(path: str) -> str:
    """The bank's file may be late."""
    return Path(path).read_text()


def place_order(order_id: str, prices: list[int]) -> None:
    total.delay(prices)
    remind.apply_async(kwargs={"order_id": order_id}, countdown=REMINDER_DELAY_SECONDS)
