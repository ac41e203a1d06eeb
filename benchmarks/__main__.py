"""``python -m benchmarks [NAME...]`` measures, and puts the tables into the manual."""

import importlib
import sys

from benchmarks.harness import publish

NAMES = (
    "shots",
    "inference",
    "training",
    "scale",
    "commands",
    "tsne",
    "accuracy",
    "realism",
    "comparison",
    "pictures",
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"There is no benchmark {min(unknown)}. There are: {', '.join(NAMES)}.")
for name in sys.argv[1:] or NAMES:
    importlib.import_module(f"benchmarks.{name}").main()
    publish()
