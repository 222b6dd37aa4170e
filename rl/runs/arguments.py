"""What the commands that open a saved policy have in common."""

import argparse
import importlib
from typing import Any

from rl.core.errors import missing_extra


def policy_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {command}", description=description)
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument(
        "--policy", default="final", help="final (the default), best, or the env step of a kept checkpoint"
    )
    return parser


def required(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise missing_extra("This", extra) from None
