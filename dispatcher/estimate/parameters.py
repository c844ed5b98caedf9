"""Every constant that the estimates rest on. docs/internals/policy.md gives the reason for each."""

import math

RECENT_SAMPLES = 8
"""How many of the latest jobs, arrivals or boots an estimate rests on."""

DEFAULT_BOOT_TIME = 60.0
"""The seconds that a boot is assumed to take until its pool has booted a worker."""

UNKNOWN_RUN_TIME = math.log(300), 2.0
"""The mean and standard deviation of the log seconds of a job about which nothing is known."""

DECLARED_RUN_TIME_SPREAD = 0.5
"""The standard deviation of the log of a job's run time over its `expected_runtime`."""

PRIOR_INTERRUPTION_RATE = 1 / 86400
"""The interruptions per second that a spot worker is assumed to meet, before any has run."""

PRIOR_EXPOSURE = 7200.0
"""As how many seconds of a worker's life that assumption counts."""

INTERRUPTION_MEMORY = 86400.0
"""The seconds in which what is known of interruptions fades by a factor of e."""

PRIOR_SPREADS = {"level": 3.0, "size": 1.0, "variant": 1.0, "gpu": 1.2, "cpu": 0.3, "type": 0.05}
"""The standard deviation of each kind of term of an app's speed model, before any job has run."""

FILTER_NOISE = 0.3
"""The variance of log run times that the filter assumes. Its errors are scaled to the real one."""

PRIOR_NOISE = 0.8
"""The variance of an app's log run times that is assumed at first."""

PRIOR_NOISE_WEIGHT = 5
"""As how many jobs that assumption counts."""

NOISE_MEMORY = 50
"""How many of an app's latest jobs the estimate of its noise rests on."""

DRIFT = 0.001
"""The variance of the change in an app's typical job from one job to the next, over its noise."""

OUTLIER = 2.5
"""A run time further than this many standard deviations from its projection counts as that far."""

JUMP = 4.0
"""A run time further off than this many standard deviations means that the inputs have changed."""

SIGNIFICANCE = 3.0
"""The standard errors by which two models must differ before the planner relies on their speeds."""

FAILURES_BEFORE_BACKOFF = 3
"""Failures after which a variant or model is backed off. One failed trial is enough."""

FIRST_BACKOFF = 3600.0
"""The seconds of the first backoff. Each further failure doubles them."""

LONGEST_BACKOFF = 7 * 86400.0
"""The seconds of the longest backoff."""
