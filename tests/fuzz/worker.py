"""Try one seed within limits on memory and time."""

import faulthandler
import resource
import traceback

MEMORY, SECONDS_FOR_A_CASE = 8 * 10**9, 120


def attempt(seed):
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    faulthandler.enable()
    faulthandler.dump_traceback_later(SECONDS_FOR_A_CASE, exit=True)
    from fuzz.trial import case, outcome  # Only the worker needs the compiler.

    text, data = case(seed)
    try:
        return outcome(text, data)
    except Exception:
        report = f"=== seed {seed}\n{text}\n{traceback.format_exc()}"
        print(report.encode(errors="backslashreplace").decode(), flush=True)
        return "fault"
