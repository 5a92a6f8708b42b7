"""Seeded sequences of token ids, and their cached counts on a real server's raw completion route."""

import random
from dataclasses import dataclass

WORD = 2229  # the one token that the weightless models generate


@dataclass
class Call:
    kind: str
    prompt: list[int]
    output_tokens: int
    slot: int | None = None


def traffic(seed, count, longest=3600, outputs=(1, 2, 3, 9, 150)):
    """Requests that append, fork, repeat, replay a scripted reply or start anew."""
    rng, calls = random.Random(seed), []

    def fresh(most):
        length = rng.choice([rng.randint(1, 8), rng.randint(1, most), rng.randint(1, most)])
        return [rng.randrange(3000, 40_000) for _ in range(length)]

    while len(calls) < count:
        kind = rng.choice(["append", "live", "replay", "fork", "fork", "late fork", "repeat", "round", "new"])
        if not calls or kind == "new":
            kind, prompt = "new", fresh(longest * 2 // 3) + fresh(300)
        else:
            earlier = rng.choice([calls[-1], calls[-1], rng.choice(calls[-8:])])
            prompt = earlier.prompt
        if kind in ("append", "replay"):
            prompt = prompt + fresh(700)
        elif kind == "live":
            prompt = prompt + [WORD] * earlier.output_tokens + fresh(700)
        elif kind == "fork":
            prompt = prompt[: rng.randint(1, len(prompt))] + rng.choice([fresh(900), fresh(900), []])
        elif kind == "late fork":
            prompt = prompt[: max(1, len(prompt) - rng.choice([1, 2, 3, 4, 5, 6, 511, 512, 513, 516, 517]))] + fresh(90)
        elif kind == "round":  # ends on a block's boundary, or one token past it
            block = rng.choice([128, 640])
            prompt = prompt + [rng.randrange(3000, 40_000) for _ in range(-len(prompt) % block + rng.randint(0, 1))]
        if len(prompt) > longest:
            continue
        calls.append(Call(kind, prompt, rng.choice(outputs)))
        if kind == "replay":
            calls.append(Call("scripted reply", prompt + fresh(200), min(outputs)))
    return calls


async def cached_count(server, call):
    body = {"model": server.served_name, "prompt": call.prompt, "max_tokens": call.output_tokens}
    if call.slot is not None:
        body["id_slot"] = call.slot
    answer = await server.client.json("/v1/completions", body | {"temperature": 0, "ignore_eos": True})
    assert answer["choices"][0]["text"].count("word") == call.output_tokens
    assert answer["usage"]["prompt_tokens"] == len(call.prompt)
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]
