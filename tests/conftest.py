import os
import sysconfig

# Tests run side by side on few cores, and the processes that they start inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Tests start `torchrun` by name, and `make test` does not activate its environment.
os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
