"""How far a fit is, in words: its objective, the trend and the time left."""

import math
import time
from collections import deque
from collections.abc import Sequence

from matrixops.runs.log import note
from matrixops.runs.state import State

RECENT = 20  # steps that set the pace; the first ones include compiling
NOTE_SECONDS = 60


def trend(history: Sequence[float]) -> str:
    if len(history) < 2 or not history[-2] or not math.isfinite(change := history[-1] - history[-2]):
        return ""
    if not change:
        return " (unchanged)"
    percent = float(f"{100 * abs(change / history[-2]):.2g}")
    return f" ({'up' if change > 0 else 'down'} {percent:g}%)"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Narrator:
    """Words each state of a fit, and notes one in the run's log every minute."""

    def __init__(self, steps: int, may_converge: bool) -> None:
        self.steps, self.may_converge = steps, may_converge  # the steps in an iteration
        self._times: deque[tuple[float, int]] = deque(maxlen=RECENT * steps)
        self._noted_at = -math.inf

    def tell(self, state: State, limit: int) -> str:
        self._times.append((now := time.monotonic(), state.step))
        parts = [f"iteration {state.step // self.steps} of {limit // self.steps}"]
        if state.history:
            parts.append(f"objective {state.history[-1]:.6g}{trend(state.history)}")
        then, step = self._times[0]
        if step < state.step < limit:
            left = (limit - state.step) * (now - then) / (state.step - step)
            parts.append(f"{'at most' if self.may_converge else 'about'} {duration(left)} left")
        message = ", ".join(parts)
        if state.step >= limit or now > self._noted_at + NOTE_SECONDS:
            self._noted_at = now
            note(message)
        return message
