from celery import shared_task
from django.db import transaction

from .models import Order

PAYMENT_SECONDS = 7 * 86400


@shared_task
def cancel_if_unpaid(order_id: int) -> None:
    Order.objects.filter(id=order_id, status="unpaid").update(status="cancelled")


@transaction.atomic
def open_order() -> Order:
    order = Order.objects.create()
    cancel_if_unpaid.apply_async_on_commit([order.id], countdown=PAYMENT_SECONDS)
    return order
