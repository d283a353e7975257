"""A DAG that squares eight numbers, each in a task of its own, and adds up the squares."""

from airflow.sdk import dag, task


@dag(schedule="@once", is_paused_upon_creation=False)
def fan_out():
    @task
    def numbers():
        return list(range(8))

    @task
    def square(number):
        return number**2

    @task
    def total(squares):
        print(f"The total is {sum(squares)}.")

    total(square.expand(number=numbers()))


fan_out()
