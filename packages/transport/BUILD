resources(name="metadata", sources=["pyproject.toml", "README.md", "LICENSE"])

python_distribution(
    name="dist",
    dependencies=[":metadata", "./src:hook", "./src:startup", "./src/kubemq_celery"],
    generate_setup=False,
    provides=python_artifact(name="kubemq-celery-transport"),
)
