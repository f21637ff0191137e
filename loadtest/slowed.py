"""`python -m loadtest.slowed PERCENT serve ...` is `fairlane serve ...` with each engine step that much longer.

It plants a regression of a known size, to try `fairlane bench --baseline` on.
"""

import sys
import time
from typing import Any

from fairlane.cli import main
from fairlane.engine.step import StepLoop


def lengthen_steps(percent: float) -> None:
    step = StepLoop.step

    def longer_step(*arguments: Any, **named: Any) -> Any:
        began_s = time.perf_counter()
        result = step(*arguments, **named)
        time.sleep((time.perf_counter() - began_s) * percent / 100)
        return result

    StepLoop.step = longer_step  # type: ignore[method-assign]


if __name__ == "__main__":
    lengthen_steps(float(sys.argv[1]))
    main(sys.argv[2:], prog_name="python -m loadtest.slowed PERCENT")
