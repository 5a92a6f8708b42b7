"""From a row for each request to a row for each conversation."""

from typing import Any

import pandas as pd

CONVERSATION = ["arm", "repeat", "conversation"]
_SUMMED = ["prompt_tokens", "cached_tokens", "credit_tokens", "uncached_tokens", "output_tokens", "wait_s", "total_s"]


def timed(requests: pd.DataFrame) -> pd.DataFrame:
    """Keeps the requests that succeeded, without fact questions and side traffic."""
    return requests[~requests.kind.isin(["probe", "side"]) & (requests.status == "ok")]


def stalls(requests: pd.DataFrame) -> "pd.Series[Any]":
    """Gives each turn's whole wait."""
    return requests.groupby([*CONVERSATION, "turn"], sort=False).wait_s.sum(skipna=False)


def by_conversation(requests: pd.DataFrame) -> pd.DataFrame:
    requests = timed(requests)
    turns = requests[requests.kind == "turn"]
    frame = requests.groupby(CONVERSATION, sort=False)[_SUMMED].sum(skipna=False)
    frame["round"] = requests.groupby(CONVERSATION)["round"].first()
    frame["worst_stall_s"] = stalls(requests).groupby(CONVERSATION).max(skipna=False)
    frame["turns"] = turns.groupby(CONVERSATION).size()
    later_turns = (frame.turns - 1).where(frame.turns > 1)
    for place in ("slot", "replica"):
        frame[f"{place}_switches"] = _switches(turns, place)
        frame[f"{place}_affinity_pct"] = 100 - 100 * frame[f"{place}_switches"] / later_turns
    return frame.reset_index()


def _switches(turns: pd.DataFrame, place: str) -> "pd.Series[Any]":
    """Counts each conversation's turns that ran in another slot or replica than the turn before."""
    keys = [turns[key] for key in CONVERSATION]
    place_before = turns[place].groupby(keys).shift()
    is_later_turn = turns.groupby(CONVERSATION).cumcount() > 0
    moved = (turns[place] != place_before).where(is_later_turn, False).astype("Int64")
    all_known = turns[place].notna().groupby(keys).all()
    return moved.groupby(keys).sum().where(all_known)
