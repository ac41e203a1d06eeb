"""Prints the seconds that hetdex_api's get_2Dimage takes for a detection. Runs in .venv-upstream."""

import sys
import time

from tests.upstream.oracle import Detections, Fibers, get_2Dimage

n, reopen = int(sys.argv[1]), "reopen" in sys.argv
detects = Detections("hdr2.1", loadtable=False)
rows = detects.hdfile.root.Detections.read()
rows = rows[rows["shotid"] == rows["shotid"][0]] if not reopen else rows
rows, fibers, times = rows[:: len(rows) // n][:n], None, []
for row in [*rows] * 2:  # the first pass warms the cache
    if fibers is not None and reopen:
        fibers.close()
    start = time.perf_counter()
    if fibers is None or reopen:
        fibers = Fibers(int(row["shotid"]), survey="hdr2.1")
    start = start if reopen else time.perf_counter()
    assert get_2Dimage(row["detectid"], detects, fibers, width=100, height=9).any()
    times.append(time.perf_counter() - start)
fibers.close()
detects.close()
print(sum(times[-n:]) / n)
