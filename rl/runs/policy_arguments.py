"""The command-line arguments that `rl.evaluate`, `rl.export` and `rl.record` share."""

import argparse


def policy_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {command}", description=description)
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument(
        "--policy", default="final", help="final (the default), best, or the env step of a kept checkpoint"
    )
    return parser
