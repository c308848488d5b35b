"""`peer_gradients.py MODEL.stan [POSITION…]`: print the seconds of one gradient by stanli, less a call's own cost."""

import json
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import stanli

_CALLS = 300


def gradient_seconds(program: Path, data: str, position: list[float]) -> float:
    model = stanli.bridgestan_model(stan_file=str(program), data=data)
    at = np.array(position) if position else np.linspace(-0.2, 0.2, model.param_unc_num())
    out = np.empty_like(at)
    return float(np.median(timeit.repeat(lambda: model.log_density_gradient(at, out=out), number=_CALLS))) / _CALLS


program = Path(sys.argv[1])
with tempfile.TemporaryDirectory() as folder:
    (trivial := Path(folder, "trivial.stan")).write_text("parameters { real x; } model { x ~ std_normal(); }")
    (no_data := Path(folder, "trivial.json")).write_text("{}")
    call = gradient_seconds(trivial, str(no_data), [])
whole = gradient_seconds(program, f"{program}.json", list(map(float, sys.argv[2:])))
print(json.dumps({"seconds": whole - call}))
