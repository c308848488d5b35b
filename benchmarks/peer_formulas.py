"""`peer_formulas.py DATA.csv FORMULA FAMILY CAP`: print the seconds from formula to table by Bambi with nutpie."""

import json
import os
import sys
import threading
import time

import arviz as az
import bambi as bmb
import numpy as np  # noqa: F401, as a formula may call it
import pandas as pd

path, formula, family, cap = sys.argv[1:]
table = pd.read_csv(path)


def give_up() -> None:
    print(json.dumps({"seconds": float(cap), "is_capped": True}), flush=True)
    os._exit(0)


timer = threading.Timer(float(cap), give_up)
timer.daemon = True
timer.start()
began = time.perf_counter()
if family == "cumulative":
    outcome = formula.split()[0]
    table[outcome] = pd.Categorical(table[outcome], ordered=True)
# Dense group effects would not fit in memory for the largest table.
bmb.config["SPARSE_DOT"] = len(table) > 10_000
model = bmb.Model(bmb.Formula(*formula.split(";")), table, family=family, dropna=True)
# nutpie splits the name of a dimension at its commas.
terms = model.components[model.family.likelihood.parent].common_terms
model.set_alias({name: "smooth" for name in terms if "," in name})
summary = az.summary(model.fit(inference_method="nutpie", chains=4, random_seed=0, progressbar=False))
r_hat = float(pd.to_numeric(summary["r_hat"], errors="coerce").max())
print(json.dumps({"seconds": time.perf_counter() - began, "is_capped": False, "r_hat": r_hat}))
