"""Write a run's policy as one ONNX file that maps raw observations to env-scale actions."""

import importlib
from pathlib import Path

import rl
from rl.config.errors import plain_errors
from rl.core.errors import needs_extra
from rl.runs.policy_arguments import policy_parser


def main() -> None:
    parser = policy_parser("rl.export", __doc__)
    parser.add_argument("--output", metavar="FILE", help="default: RUN_DIR/policy.onnx")
    options = parser.parse_args()
    with plain_errors():
        policy = rl.load_policy(options.run_dir, options.policy)
        with needs_extra("This", "export"):
            for module in ("onnx", "onnxscript", "onnxruntime"):
                importlib.import_module(module)
        from rl.runs.onnx import exported
        from rl.system.files import atomic

        model, description = exported(policy)
        path = Path(options.output or Path(options.run_dir).expanduser() / "policy.onnx")
        with atomic(path) as file:
            file.write(model)
        print(f"Wrote {path}\n{description}")


if __name__ == "__main__":
    main()
