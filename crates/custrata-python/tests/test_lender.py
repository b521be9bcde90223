"""Loans for one operation are ordered with the consumer's stream, and with nothing else."""

import numpy as np
import pytest
from foreign import View
from support import PART, assert_same, part

import custrata
from custrata._native import _Lender


@pytest.mark.parametrize("is_scanned", [False, True])
def test_an_upload_follows_the_late_reads_of_what_it_replaces(is_scanned, gpu, library):
    parts, lender = [gpu.store(part(i)) for i in range(7)], _Lender(gpu)
    steps = lender.scan([[it] for it in parts], 0, PART) if is_scanned else None
    streams, copies = [library.stream(), library.stream()], library.alloc(14 * PART)
    for number, stored in enumerate(parts * 2):
        stream = streams[number % 2]
        with lender.lend([stored], steps, stream) as loan:
            view = View(*loan.capsules())
            library.stall(stream, 0.002)
            library.copy(copies + number * PART, view.address, PART, stream)
            assert loan.is_borrowed()
            view.close()
            assert not loan.is_borrowed()
    gpu.synchronize()
    expected = np.concatenate([part(i % 7) for i in range(14)])
    assert_same(library.read(copies, 14 * PART, streams[0]), expected)


def test_a_capsule_that_outlives_its_loan_keeps_its_bytes(gpu, library):
    parts, stream = [gpu.store(part(i)) for i in range(7)], library.stream()
    with _Lender(gpu).lend(parts[:1], None, stream) as loan:
        view = View(*loan.capsules())
    parts[0].evict()
    for stored in parts[1:]:
        stored.read()
    assert_same(library.read(view.address, PART, stream), part(0))
    view.close()


def test_a_scans_step_is_not_lent_as_another_size(gpu):
    small, large, lender = gpu.store_zeros(1), gpu.store_zeros(100), _Lender(gpu)
    with pytest.raises(custrata.InvalidInputError, match="not the scan's next step"):
        lender.lend([large], lender.scan([[small]], 0, 0), 0)
