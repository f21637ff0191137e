"""A machine for the tuner's simulator, like a 135M model on two cores."""

from fairlane.config import Settings
from fairlane.engine.startup.token_budget import Timing
from fairlane.tuning.replica import Replica
from fairlane.tuning.simulator import Machine
from fairlane.tuning.step_times import StepTimes

STEP_TIMES = StepTimes(step_s=0.011, token_s=((0, 9e-4),), sample_s=4e-4, pair_s=5e-7, read_s=9e-7)


def machine(gateway_s=0.0, **replica):
    decode_s, short_s = (STEP_TIMES.of_counts(tokens, 1, tokens**2 / 2, tokens) for tokens in (1, 64))
    timing = Timing(short_s / 64, (short_s - decode_s) / 64, decode_s, short_s)
    sizes = {"pages": 4000, "context_tokens": 8192, "vocab_size": 49152, "attention_tokens": 3000} | replica
    settings = Settings(device="cpu", backend="cpu", max_num_seqs=32)
    return Machine(Replica(settings, timing, timing.cost_model(3000, 1e-4, 0.27), **sizes), STEP_TIMES, gateway_s)
