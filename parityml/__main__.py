"""``python -m parityml``."""

from parityml.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
