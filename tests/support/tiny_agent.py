"""The smallest agent: it runs each shell command that the model asks for, until the model asks for none."""

import json
import os
import subprocess
from urllib.request import Request, urlopen

BASH = {"name": "bash", "parameters": {"type": "object", "properties": {"command": {"type": "string"}}}}


def main():
    messages = [
        {"role": "system", "content": "You work in a shell."},
        {"role": "user", "content": os.environ["PREFIXBENCH_TASK"]},
    ]
    while True:
        tools = [{"type": "function", "function": BASH}]
        body = json.dumps({"model": os.environ["PREFIXBENCH_MODEL"], "messages": messages, "tools": tools}).encode()
        url = os.environ["PREFIXBENCH_URL"] + "/chat/completions"
        with urlopen(Request(url, body, {"Content-Type": "application/json"})) as response:
            reply = json.load(response)["choices"][0]["message"]
        if not reply.get("tool_calls"):
            return
        (call,) = reply["tool_calls"]
        output = subprocess.getoutput(json.loads(call["function"]["arguments"])["command"])
        messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": output}]


if __name__ == "__main__":
    main()
