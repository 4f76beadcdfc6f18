"""Reading ahead changes neither the order of the strips nor how a failure shows."""

import threading
import time

import pytest

from distglm.engine.read_ahead import read_in_turn


class Stub:
    def __init__(self, value, wait, threads):
        self.value, self.wait, self.threads = value, wait, threads

    def read(self, rows):
        self.threads.add(threading.get_ident())
        time.sleep(self.wait)
        return 12 / self.value


@pytest.mark.parametrize("slow", range(6))
def test_strips_come_in_order_wherever_storage_stalls(slow):
    threads = set()
    readers = [Stub(k + 1, 0.01 * (k == slow), threads) for k in range(6)]
    assert list(read_in_turn(readers, slice(0, 1))) == [12 / (k + 1) for k in range(6)]
    assert len(threads) > 1 or slow == 5


def test_a_failed_read_is_raised_in_its_turn():
    strips = read_in_turn([Stub(value, 0.01, set()) for value in (1, 2, 0, 3)], slice(0, 1))
    assert (next(strips), next(strips)) == (12, 6)
    with pytest.raises(ZeroDivisionError):
        next(strips)
