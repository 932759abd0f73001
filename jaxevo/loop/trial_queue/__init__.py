"""Ask and tell for a job queue. docs/job-queue.md is the guide."""

from jaxevo.loop.trial_queue.queue import Trial, TrialQueue

__all__ = ["Trial", "TrialQueue"]
