"""Running ``celery kubemq`` for its JSON."""

import json
import re


def ask(deployment, *arguments, status=0, **config):
    exited, output = deployment.run("kubemq", *arguments, "--json", **config)
    assert exited == status, output
    # The rest is what it wrote to stderr.
    return json.JSONDecoder().raw_decode(output, re.search(r'(?m)^(\[\]?$|\{")', output).start())[0]


def problems(findings):
    found = [each for each in findings if each["status"] != "ok"]
    assert all(each["remedy"] for each in found)
    return [(each["check"], each["status"]) for each in found]
