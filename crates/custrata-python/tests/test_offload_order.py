"""Which orders of use are learnt, and how soon."""

import random

import pytest

pytest.importorskip("torch")

from custrata._offload.order import LoopDetector


def steps(start, stop):
    return "".join(map(chr, range(start, stop)))


FORWARD = steps(0, 120)
BLOCKS = [steps(start, start + 20) for start in range(0, 120, 20)]
PASSES = {
    "a chain": FORWARD,
    "a tied head": FORWARD + FORWARD[0],
    "each weight twice": "".join(step * 2 for step in FORWARD),
    "training": FORWARD + FORWARD[::-1],
    "checkpointing": FORWARD + "".join(block + block[::-1] for block in BLOCKS[::-1]),
    "inner loops": "".join(block + block[-2:] * 8 for block in BLOCKS),
}


def foreseen(order, sequence):
    count = 0
    for step in sequence:
        order.observe(step)
        count += order.taken > 1
    return count


@pytest.mark.parametrize("kind", PASSES)
def test_most_of_the_second_pass_and_all_later_ones_are_foreseen(kind):
    order, one = LoopDetector(), PASSES[kind]
    counts = [foreseen(order, one) for _ in range(40)]
    assert counts[1] >= 0.4 * len(one)
    assert counts[2:] == [len(one)] * 38
    assert len(order.loop) == len(one)


def test_a_decoder_is_foreseen_whatever_the_number_of_tokens_after_its_encoder():
    order = LoopDetector()
    for tokens in (10, 3, 25, 1, 12, 12, 30):
        sequence = steps(200, 260) + FORWARD * tokens
        assert foreseen(order, sequence) >= len(sequence) - 60 - 2 * len(FORWARD)


def test_experts_that_the_data_chooses_soon_start_no_scan():
    order, rng, scans = LoopDetector(), random.Random(0), 0
    for _ in range(50):
        for layer in range(0, 16 * 30, 30):
            chosen = [layer + 6 + 3 * expert for expert in sorted(rng.sample(range(8), 2))]
            for step in steps(layer, layer + 6) + "".join(steps(it, it + 3) for it in chosen):
                order.observe(step)
                scans += order.taken == 1
    assert scans < 10
