"""Etude's hot paths compared with baselines, which run under their own Python and import nothing of Etude."""

import os

# One thread, as the launcher gives each service. It is set here because every module of this package imports this
# file before numpy.
os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")
