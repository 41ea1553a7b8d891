"""One example of each kind of schedule."""

EXAMPLES = {
    "constant": {"peak": 0.02, "warmup_steps": 5, "warmup_start": 0.001},
    "linear": {"peak": 0.02, "end": 0.001, "steps": 30, "warmup_steps": 3},
    "polynomial": {"peak": 0.02, "end": 0.001, "steps": 7, "power": 2, "cycle": True},
    "exponential": {"peak": 0.02, "rate": 0.5, "period": 9, "min": 0.001},
    "staircase": {"peak": 0.02, "rate": 0.8, "period": 7},
    "step": {"peak": 0.02, "gamma": -0.003, "period": 3, "mode": "additive", "min": 0},
    "inverse_time": {"peak": 0.02, "rate": 0.5, "period": 3, "staircase": True, "offset": 2},
    "piecewise": {"boundaries": [4, 20], "values": [0.02, 0.005, 0.01], "warmup_steps": 2},
    "cosine": {"peak": 0.02, "end": 0.002, "steps": 25, "hold": False, "max": 0.015},
    "cosine_restarts": {"peak": 0.02, "period": 3, "period_factor": 2, "peak_factor": 0.8},
    "linear_cosine": {"peak": 0.02, "steps": 30, "periods": 1.5},
    "noisy_linear_cosine": {"peak": 0.02, "steps": 30, "seed": 3, "min": 0},
    "inverse_sqrt": {"peak": 0.02, "warmup_steps": 4, "timescale": 7},
    "wsd": {"peak": 0.02, "steps": 30, "warmup_ratio": 0.1, "decay_ratio": 0.4, "end": 0.001},
    "one_cycle": {"peak": 0.02, "steps": 27, "three_phase": True},
    "cyclic": {"base": 0.002, "peak": 0.02, "step_size_up": 4, "mode": "triangular2"},
    "random": {"low": 0.001, "high": 0.02, "seed": 5, "warmup_steps": 4},
    "ornstein_uhlenbeck": {"mean": 0.01, "sigma": 0.004, "absolute": True, "seed": 7},
}
EXAMPLES = {kind: {"schedule": kind, **options} for kind, options in EXAMPLES.items()}
