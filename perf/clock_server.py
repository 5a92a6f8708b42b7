"""A chat server whose first token always takes the same time: clock_server.py TTFT_S TOKENS. Prints its URL."""

import asyncio
import json
import re
import sys

TOKEN_GAP_S = 0.01
MODELS = b'{"object": "list", "data": [{"id": "clock", "object": "model"}]}'


def _framed(data: bytes) -> bytes:
    return f"{len(data):x}\r\n".encode() + data + b"\r\n"


def _event(choices: list[dict[str, object]], **more: object) -> bytes:
    chunk = {"id": "c", "object": "chat.completion.chunk", "model": "clock", "choices": choices, **more}
    return _framed(f"data: {json.dumps(chunk)}\n\n".encode())


OPENING = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
OPENING += _event([{"index": 0, "delta": {"role": "assistant"}}])
TOKEN = _event([{"index": 0, "delta": {"content": " word"}}])
LAST = _event([{"index": 0, "delta": {}, "finish_reason": "length"}])


async def _serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, ttft_s: float, tokens: int) -> None:
    try:
        while head := await reader.readuntil(b"\r\n\r\n"):
            size = int(found[1]) if (found := re.search(rb"(?i)content-length: (\d+)", head)) else 0
            await reader.readexactly(size)
            if b"/chat/completions " not in head:
                status, page = ("200 OK", MODELS) if b"/v1/models " in head else ("404 Not Found", b"{}")
                writer.write(f"HTTP/1.1 {status}\r\nContent-Length: {len(page)}\r\n\r\n".encode() + page)
                continue
            writer.write(OPENING)
            for number in range(tokens):
                await asyncio.sleep(TOKEN_GAP_S if number else ttft_s)
                writer.write(TOKEN)
            usage = {"prompt_tokens": size // 4, "completion_tokens": tokens, "total_tokens": size // 4 + tokens}
            writer.write(LAST + _event([], usage=usage) + _framed(b"data: [DONE]\n\n") + _framed(b""))
    except (asyncio.IncompleteReadError, ConnectionError):
        pass
    finally:
        writer.close()


async def main(ttft_s: float, tokens: int) -> None:
    server = await asyncio.start_server(
        lambda *ends: _serve(*ends, ttft_s, tokens), "127.0.0.1", 0, backlog=4096, limit=1 << 22
    )
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(float(sys.argv[1]), int(sys.argv[2])))  # uvloop's timers are whole milliseconds
