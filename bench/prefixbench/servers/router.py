"""vllm-router and sglang-router, launched on loopback before a set of replicas."""

import tempfile
from pathlib import Path

from prefixbench.config.server import ServerConfig
from prefixbench.core.ports import LOOPBACK, free_port
from prefixbench.engines.command import Command, flags
from prefixbench.engines.install import installed_python, pins, python_env
from prefixbench.servers.process import Process
from prefixbench.wire.client import Client

# For each router: its sticky policy, and the header that this policy reads.
STICKY = {
    "vllm-router": ("sticky_least_loaded", "x-session-id"),
    "sglang-router": ("manual", "X-SMG-Routing-Key"),
}


class Router:
    def __init__(self, config: ServerConfig, workers: list[str], log: Path) -> None:
        name, port = str(config.router), free_port()
        module = name.replace("-", "_")
        policy, header = STICKY[name] if config.routing == "sticky" else (config.routing, "")
        self._header: str = header
        python = installed_python(module) or python_env(name, pins(name))
        arguments = flags(
            host=LOOPBACK,
            port=port,
            policy=policy,
            prometheus_host=LOOPBACK,
            prometheus_port=free_port(),
            disable_retries=True,  # they would hide failures inside TTFT
            health_check_interval_secs=86_400,  # SGLang's /health runs a request
            worker_startup_check_interval=1,
            request_timeout_secs=round(config.timeout_s) + 1,
            log_level="error",
        )
        self.command = Command([str(python), "-m", f"{module}.launch_router", *arguments, "--worker-urls", *workers])
        self.process = Process(self.command, log, Path(tempfile.mkdtemp(prefix="prefixbench-")))
        self.client = Client(f"http://{LOOPBACK}:{port}", config.timeout_s)
        self._workers = len(workers)

    async def ready(self) -> bool:
        return bool((await self.client.json("/readiness")).get("healthy_workers") == self._workers)

    def headers(self, conversation: str) -> dict[str, str]:
        return {self._header: conversation.encode().hex()} if self._header else {}

    async def stop(self) -> None:
        await self.client.close()
        self.process.stop()
