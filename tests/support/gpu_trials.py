"""Trials that spoil or end their process, so each runs in one of its own.

They take any TensorRT and any driver.
"""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from limphome.runtime import load_bundle, replay
from limphome.runtime.inference.backends.selection import open_backend, open_for_run
from limphome.runtime.inference.backends.tensorrt import discovery
from limphome.runtime.inference.backends.tensorrt.cuda_context import primary_context

KEPT_UNTIL_EXIT = []


def in_new_thread(work, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *arguments).result()


def threads(bundle, drive):
    """Threads end with back ends open in every way that we know, and then so does the process."""
    expected = list(replay(bundle, drive, backend="tensorrt"))
    shared = replay(bundle, drive)
    found = [in_new_thread(next, shared), next(shared), *in_new_thread(list, shared)]

    in_new_thread(next, replay(bundle, drive))
    worker = threading.local()
    in_new_thread(lambda: setattr(worker, "backend", open_backend(bundle)))
    KEPT_UNTIL_EXIT.extend([replay(bundle, drive), in_new_thread(open_backend, bundle)])
    in_new_thread(next, KEPT_UNTIL_EXIT[0])

    ticking = threading.Event()

    def tick_for_ever():
        with open_for_run(bundle) as backend:
            while True:
                backend.infer(1, [sensor[0] for sensor in bundle.known.windows])
                ticking.set()
                time.sleep(0.001)

    threading.Thread(target=tick_for_ever, daemon=True).start()
    assert ticking.wait(60)
    return found == expected


def illegal_access(bundle, mode):
    """A real kernel spoils the context during a run.

    Return who answers from then on, and who in the next run.
    """
    from support import kernels

    if mode == "plain":
        sys.modules["cuda.bindings.driver"] = None
    with open_for_run(bundle, "tensorrt") as backend:
        with primary_context(discovery.find_gpu()[0]):
            kernels.break_the_context()
        backend.check_known()
        found = {"answers": backend.name, "failure": backend.take_failure()}
    with open_for_run(bundle) as backend:
        return {**found, "next run": backend.name}


if __name__ == "__main__":
    trial, folder, argument = sys.argv[1:]
    print(json.dumps(globals()[trial](load_bundle(folder), argument)))
