"""Running ``celery kubemq`` for its JSON."""

import json
import types

from click.testing import CliRunner

from kubemq_celery._commands import kubemq


def run(deployment, *arguments, input=None, **config):
    """Run the command in this process, which is much quicker, and return Click's result."""
    context = types.SimpleNamespace(app=deployment.new_app(**config))
    return CliRunner().invoke(kubemq, arguments, input, obj=context, catch_exceptions=False)


def ask(deployment, *arguments, status=0, **config):
    result = run(deployment, *arguments, "--json", **config)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def problems(findings):
    found = [each for each in findings if each["status"] != "ok"]
    assert all(each["remedy"] for each in found)
    return [(each["check"], each["status"]) for each in found]
