import os

# Tests run side by side on few cores, and the processes that they start inherit this.
os.environ.setdefault("OMP_NUM_THREADS", "1")
