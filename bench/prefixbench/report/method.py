"""The page's account of how a run was made: its rules, workloads, load, servers and machine."""

import json
import shlex
from typing import Any

from prefixbench.analysis.tables import Run
from prefixbench.core.errors import several
from prefixbench.report.glossary import what_workload_is
from prefixbench.report.page import Section
from prefixbench.report.phrases import listed
from prefixbench.results.meta import Hardware, RunMeta, ServerDescription

RULES = (
    "Each arm starts from an empty cache, and is compared only with an arm that played the same conversations. "
    "A strategy pays for its own requests and its own computing time. An arm is called faster or slower only if the "
    "95% interval of its wait lies wholly on one side of its baseline's."
)
MOST_VALUES = 12


def method(run: Run) -> Section:
    meta = run.meta
    terms = _workloads(run) | _load(meta)
    listings = {}
    for name, server in meta["servers"].items():
        terms[name] = _server(server)
        if server["command"]:
            listings[f"The command line of {name}"] = shlex.join(server["command"])
    if any(server["replicas"] > 1 for server in meta["servers"].values()):
        terms["Router"] = _router(meta)
    if meta["source"] == "measured":
        terms["Machine"] = _machine(meta["hardware"])
    terms["Made"] = f"{meta['created']}, by prefixbench {meta['versions'].get('prefixbench', '')}"
    listings["The config"] = json.dumps(meta["config"], indent=2, ensure_ascii=False)
    return Section("Method", paragraphs=[RULES], terms=terms, listings=listings)


def _workloads(run: Run) -> dict[str, str]:
    played = run.conversations.groupby(["arm", "repeat"]).size().groupby("arm").max()
    counts: dict[str, set[int]] = {}
    for name, arm in run.meta["arms"].items():
        if name in played:
            counts.setdefault(arm["workload"]["kind"], set()).add(int(played[name]))
    terms = {}
    for kind, own in counts.items():
        conversations = several(max(own), "conversation")
        if len(own) > 1:
            conversations = f"{min(own):,} to {conversations}"
        terms[f"Workload {kind}"] = f"{what_workload_is(kind)}; {conversations} in each repeat of an arm"
    return terms | {"Repeats": str(run.meta["config"].get("repeats", 1))}


def _load(meta: RunMeta) -> dict[str, str]:
    at_once = []
    for arm in meta["arms"].values():
        default = 1 if arm["load"]["arrivals"] == "fixed" else "as many as arrive"
        at_once.append(str(arm["load"]["concurrency"] or default))
    return {"Conversations at once": listed(at_once, MOST_VALUES)}


def _router(meta: RunMeta) -> str:
    def values(key: str) -> list[Any]:
        default = meta["config"].get("server", {}).get(key)
        return [arm["point"].get(f"server.{key}", default) for arm in meta["arms"].values()]

    routers = listed(router or "prefixbench itself" for router in values("router"))
    return f"{routers}, with the policy {listed(map(str, values('routing')))}"


def _server(server: ServerDescription) -> str:
    parts = [f"{server['model']} on {server['engine']}"]
    if server["version"]:
        parts.append(f"version {server['version']}")
    if server["precision"]:
        parts.append(f"precision {server['precision']}")
    sizes = {"a context": server["context"], "a cache": server["cache_tokens"], "blocks": server["block_tokens"]}
    parts += [f"{name} of {several(tokens, 'token')}" for name, tokens in sizes.items() if tokens]
    if server["slots"]:
        parts.append(several(server["slots"], "slot"))
    if server["replicas"] > 1:
        parts.append(several(server["replicas"], "replica"))
    for key, value in server["details"].items():
        parts.append(f"{key}: {' '.join(map(str, value)) if isinstance(value, list) else value}")
    return "; ".join(parts)


def _machine(hardware: Hardware) -> str:
    cpu = f"{several(hardware['cores'], 'core')} of {hardware['cpu']}"
    return ", ".join([hardware["system"], cpu, f"{hardware['memory_gib']} GiB of memory", *hardware["gpus"]])
