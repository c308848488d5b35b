import os

import torch
from hypothesis import HealthCheck, settings

# Tests run side by side on small tensors, where torch's own threads only get in the way.
torch.set_num_threads(1)

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=2000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
