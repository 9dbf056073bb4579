"""torchrun, with ranks that fork from its agent instead of starting as new interpreters.

Importing torch and a trainer costs more than most of the tests' jobs do. Here the agent imports what the
script needs from those libraries, once for all ranks. The arguments are torchrun's.
"""

import ast
import gc
import signal
import sys
from pathlib import Path

from torch.distributed import run

LIBRARIES = {"accelerate", "lightning", "shardpipes", "torch", "torchdata", "torchtitan", "transformers"}


def import_libraries_of(script):
    source = script.read_text()
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            module = getattr(statement, "module", None) or statement.names[0].name
            if module.partition(".")[0] in LIBRARIES:
                exec(ast.unparse(statement), {})
    if "torch.optim" in source:
        import torch._dynamo  # noqa: F401  (the first optimizer would import it)


def run_rank(*arguments, run_script=run.run_script_path):
    """With the signal handlers that it inherits from the agent, a rank in a collective could not be ended."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run_script(*arguments)


if __name__ == "__main__":
    arguments = run.parse_args(["--start-method", "fork", "--run-path", *sys.argv[1:]])
    script = Path(arguments.training_script).resolve()
    sys.path[0] = str(script.parent)  # as it would be for `python script.py`
    gc.disable()  # imports make little garbage, and collecting it is a good part of their time
    import shardpipes  # noqa: F401

    import_libraries_of(script)
    gc.freeze()  # or each rank's collections would copy all that it shares with the agent
    gc.enable()
    run.run_script_path = run_rank
    run.run(arguments)
