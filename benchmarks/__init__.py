"""gradtight's speed and memory, against hand-written loops and other frameworks. See docs/benchmarks.md."""

import os

os.environ["TRAINER_TELEMETRY"] = "0"  # some releases of Coqui Trainer report each run to a server
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces each start and stop
