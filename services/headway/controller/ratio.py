"""The PID that turns measured staleness into the async ratio."""

from dataclasses import dataclass

from headway.spec.models import AdaptiveAsync

PROPORTIONAL, INTEGRAL, DERIVATIVE = 0.3, 0.15, 0.05
SMOOTHING = 0.5


@dataclass(frozen=True)
class Pid:
    """The output is the ratio itself. Adding it to the last ratio would integrate twice, and swing for ever."""

    output: float = 0.0
    integral: float = 0.0
    average: float | None = None

    def ratio(self, settings: AdaptiveAsync) -> float:
        return _clamp(self.output, settings)

    def after(self, staleness: float, settings: AdaptiveAsync) -> "Pid":
        before = staleness if self.average is None else self.average
        average = before + SMOOTHING * (staleness - before)
        error = settings.target_staleness - average
        integral = _clamp(_clamp(self.integral, settings) + INTEGRAL * error, settings)
        return Pid(PROPORTIONAL * error + integral + DERIVATIVE * (before - average), integral, average)


def _clamp(ratio: float, settings: AdaptiveAsync) -> float:
    return min(max(ratio, settings.min_async_ratio), settings.max_async_ratio)
