"""An object for worker processes to hold."""

import os
import sys
import threading

from nautilus.tuners.measure.output_check import CheckResult


class Host:
    calls = 0

    def count(self):
        print("a stray print", flush=True)
        self.calls += 1
        return self.calls

    def pid(self):
        return os.getpid()

    def throw(self, error):
        raise error

    def die(self):
        print("last words", file=sys.stderr, flush=True)
        os._exit(7)

    def hang(self):
        threading.Event().wait()


class NumberBench:
    """The key of a candidate's code is its time. It starts once the file is there."""

    def __init__(self, signal):
        while not signal.exists():
            threading.Event().wait(0.01)

    def load(self, key, module, binary):
        pass

    def run(self, key):
        pass

    def check(self):
        return CheckResult(None, None)

    def time(self, key, best):
        return float(key)
