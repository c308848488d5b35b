"""`cold_start.py MODEL DATA.json DRAWS`: time the imports, and then source text to a printed summary.

With DRAWS = 1 it stops at the first draw after a chain's warm-up.
"""

import json
import sys
import time
import warnings
from pathlib import Path

began = time.perf_counter()
from quivers.dsl import load  # noqa: E402
from quivers.inference import MCMC  # noqa: E402

imports = time.perf_counter() - began
data, draws = json.loads(Path(sys.argv[2]).read_text()), int(sys.argv[3])
warnings.simplefilter("ignore")

began = time.perf_counter()
result = MCMC(num_samples=draws, num_chains=4 if draws > 1 else 1).run(load(sys.argv[1]).morphism, None, data)
if draws > 1:
    print(result.summary())
print(json.dumps({"imports": imports, "after": time.perf_counter() - began}))
