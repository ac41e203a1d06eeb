"""``python -m benchmarks [NAME...]`` measures, and puts the tables into the manual."""

import importlib
import sys
from pathlib import Path

from benchmarks.harness import publish

#: A benchmark is a module with a ``main``.
NAMES = sorted(
    path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if "\ndef main(" in path.read_text()
)

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"There is no benchmark {min(unknown)}. There are: {', '.join(NAMES)}.")
for name in sys.argv[1:] or NAMES:
    importlib.import_module(f"benchmarks.{name}").main()
    publish()
