"""Benchmarks: Duly beside its peers. `make bench` runs them; docs/benchmarks.md has the method."""

import asyncio
import os

# The environment carries the choice of loop to every process that a suite starts.
UVLOOP = "BENCH_UVLOOP"

if UVLOOP in os.environ:
    import uvloop

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
