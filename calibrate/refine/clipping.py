"""Consumer-aware ranges in place of min/max."""

from dataclasses import replace

from calibrate.candidate import Candidate


def clip_ranges(candidate: Candidate) -> Candidate:
    return replace(candidate, ranges=replace(candidate.ranges, consumer_aware=True))
