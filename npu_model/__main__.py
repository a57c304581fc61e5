"""Makes `python -m npu_model` the same as `npu-model`."""

import sys

from npu_model.cli import main

if __name__ == "__main__":
    sys.exit(main())
