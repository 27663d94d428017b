"""Sharing work among several devices, or over Ray.

One thread hands out the work, so no task is in two places. These limits are worked out from costs on one machine:

- The caller of `predict` spends 0.13 ms on a network that takes a worker 4 ms, so some 30 cores keep it busy. For more,
  split the input and run a caller for each part. The shared file system is next, at 12 MB/s for each core.
- Without Ray, each device costs the host a thread and a process, and every model crosses the host's link.
- `build` writes and fits all probes in one process. One device's ten minutes fit in about 25 s, so give many devices a
  short budget.
"""
