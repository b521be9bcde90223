"""Finding the loop in a sequence of steps, with no knowledge of where a pass begins.

If the last few steps, the *context*, have occurred before, the steps since then are taken to
repeat. A loop that soon breaks doubles the context. That tells a block's recomputation from its
forward pass, and makes an order that depends on the data, as of experts, predict nothing.
"""

MIN_CONTEXT = 8
# The longest context and the history that is kept, as multiples of the number of distinct steps.
MAX_CONTEXT = 2
HISTORY = 16


class LoopDetector:
    """Predicts the next steps. Each step is one character, so that `str` does the searching."""

    def __init__(self) -> None:
        self.loop = ""
        """The steps that are expected to repeat, if any."""
        self.taken = 0
        """How many steps have followed the loop, its first included."""
        self._history = ""
        self._steps: set[str] = set()
        self._doublings = 0

    def observe(self, step: str) -> None:
        self._steps.add(step)
        self._history += step
        if len(self._history) > 2 * HISTORY * len(self._steps):
            self._history = self._history[-HISTORY * len(self._steps) :]
        if self.loop and self.loop[self.taken % len(self.loop)] == step:
            self.taken += 1
            return
        longest = MAX_CONTEXT * len(self._steps)
        if self.loop:
            has_lasted = self.taken >= longest
            self._doublings = 0 if has_lasted else min(self._doublings + 1, longest.bit_length())
        shortest = min(MIN_CONTEXT, (len(self._steps) + 1) // 2)
        context = self._history[-min(shortest << self._doublings, longest) :]
        start = self._history.rfind(context, 0, -1)
        self.loop = self._history[start + len(context) - 1 : -1] if start >= 0 else ""
        self.taken = int(start >= 0)
