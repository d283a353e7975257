python_sources(name="hook")

resource(name="startup", source="kubemq_celery.pth")
