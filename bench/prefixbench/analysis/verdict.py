"""What a comparison of two arms can find."""

from enum import StrEnum


class Verdict(StrEnum):
    BASELINE = "baseline"
    FASTER = "faster"
    SLOWER = "slower"
    FEWER_TOKENS = "fewer tokens"
    MORE_TOKENS = "more tokens"
    SAME_TOKENS = "same tokens"
    SOLVES_FEWER = "solves fewer tasks"  # which no saving of time or tokens makes up for
    UNCLEAR = "no clear difference"
    NEVER_ACTED = "never acted"
    # The rest say why there is no comparison.
    TOO_FEW = "too few to compare"
    NOT_TIMED = "not timed"
    NO_COUNTS = "no counts"
    NO_BASELINE = "no baseline"
    DIFFERENT_WORK = "different work"
    OLDER_RULES = "measured by older rules"
    SIMULATED_AGAINST_MEASURED = "simulated against measured"
    CLIENT_TOO_SLOW = "client too slow"
    UNLIKE_HARDWARE = "unlike hardware"
    ENGINES_NOT_RANKED = "engines not ranked"
    FAILED = "failed"
    SKIPPED = "skipped"
    INCOMPLETE = "incomplete"
    DAMAGED = "damaged"


BETTER = (Verdict.FASTER, Verdict.FEWER_TOKENS)
WORSE = (Verdict.SLOWER, Verdict.MORE_TOKENS)
COMPARED = (*BETTER, *WORSE, Verdict.SAME_TOKENS, Verdict.UNCLEAR)
