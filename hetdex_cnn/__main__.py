"""``python -m hetdex_cnn``."""

from hetdex_cnn.cli.main import main

main()
