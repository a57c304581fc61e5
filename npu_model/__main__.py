"""Makes `python -m npu_model` the same as `npu-model`."""

import sys

from npu_model.cli import run

if __name__ == "__main__":
    sys.exit(run())
