"""``make chaos``. It uses the server binary in KUBEMQ_SERVER_BIN, or else the fake."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from pytest_kubemq import FakeKubeMQ, KubeMQProcess

from .run import FAULTS, KILL_BROKER, run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tasks", type=int, default=10_000)
parser.add_argument("--faults", type=int, default=30)
parser.add_argument("--workers", type=int, default=3)
parser.add_argument("--seconds", type=float, default=0.02, help="of each task")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--kill-broker", action="store_true", help="every fault is a broker SIGKILL")
options = vars(parser.parse_args())
kinds = (KILL_BROKER,) if options.pop("kill_broker") else tuple(FAULTS)

binary = os.environ.get("KUBEMQ_SERVER_BIN")
folder = Path(tempfile.mkdtemp(prefix="kubemq-chaos-"))
print(f"Server: {binary or 'the fake'}. Logs and ledger: {folder}", flush=True)
with KubeMQProcess(binary) if binary else FakeKubeMQ() as broker:
    outcome = run(broker, folder, kinds=kinds, **options)

for fault, count in sorted(outcome.faults.items()):
    print(f"{fault:<18}{count:>7}")
print(f"{'confirmed tasks':<18}{outcome.confirmed:>7}")
print(f"{'repeated starts':<18}{outcome.repeated:>7}")
print(f"{'allowed repeats':<18}{outcome.allowed:>7}")
print(f"{'never finished':<18}{len(outcome.lost):>7}")
print(f"{'stranded':<18}{outcome.stranded:>7}")
sys.exit(bool(outcome.lost or outcome.stranded or outcome.repeated > outcome.allowed))
