"""Write a run's policy as one ONNX file that maps raw observations to env-scale actions."""

from pathlib import Path

import rl
from rl.config.errors import plain_errors
from rl.runs.arguments import policy_parser, required


def main() -> None:
    parser = policy_parser("rl.export", __doc__)
    parser.add_argument("--output", metavar="FILE", help="default: RUN_DIR/policy.onnx")
    options = parser.parse_args()
    with plain_errors():
        policy = rl.load_policy(options.run_dir, options.policy)
        for module in ("onnx", "onnxscript", "onnxruntime"):
            required(module, "export")
        from rl.runs.onnx import exported
        from rl.system.files import atomic

        model, description = exported(policy)
        path = Path(options.output or Path(options.run_dir).expanduser() / "policy.onnx")
        with atomic(path) as file:
            file.write(model)
        print(f"Wrote {path}\n{description}")


if __name__ == "__main__":
    main()
