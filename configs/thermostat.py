"""The gains of a PI controller for a heater with a delay, for workers.toml. It is plain Python."""

from collections import deque

import jaxevo

SETPOINT, STEP_COUNT, DELAY = 20.0, 2000, 25

space = {
    "proportional": jaxevo.real(1e-3, 10, log=True),
    "integral": jaxevo.real(1e-6, 1, log=True),
}


def compute_error(gains):
    """The mean absolute error of the temperature."""
    temperature = error_sum = absolute_sum = 0.0
    powers = deque([0.0] * DELAY)
    for _ in range(STEP_COUNT):
        error = SETPOINT - temperature
        error_sum += error
        absolute_sum += abs(error)
        power = gains["proportional"] * error + gains["integral"] * error_sum
        powers.append(min(max(power, 0), 100))
        temperature += (powers.popleft() - temperature) / 100
    return absolute_sum / STEP_COUNT
