"""Routing each request to its handler, and the handlers for starting up and for memory."""

from __future__ import annotations  # some builds of torch have no distributed classes

import math
import os
import socket
import sys
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..attention import registry
from ..parallel.mesh import TIMEOUT, ProcessGroups
from ..rpc import requests
from ..rpc.auth import interface_of
from ..rpc.heartbeat import Heartbeat
from ..rpc.worker_args import WorkerArgs
from ..runtime.accelerator import open_device
from ..runtime.devices import Device, DeviceFacts, network_environment, vendor_of
from ..runtime.host_memory import available_ram
from ..weights.quant.trials import verify_quant_kernels
from . import rates
from .dit_runner import DiTRunner
from .model_cache import ModelCache
from .text_runner import TextRunner
from .vae_runner import VAERunner

STORE_OPTIONS: dict[str, Any] = {"timeout": TIMEOUT, "use_libuv": sys.platform != "win32"}  # Windows builds lack libuv


class Handlers:
    """A worker's state. It starts in stages, and each stage adds the routes of the requests that it makes possible."""

    def __init__(self, args: WorkerArgs, address: str) -> None:
        self._args = args
        self._address = address  # by which the caller reaches this machine
        self._store: dist.Store | None = None
        self._device: Device | None = None
        self._models: ModelCache | None = None
        self._state = ""
        self._held = 0
        self._routes: dict[type, Callable[[Any], Any]] = {}
        self._route(requests.Describe.served_by(self._describe), requests.OpenStore.served_by(self._open_store))

    def _route(self, *routes: requests.Route) -> None:
        self._routes.update(routes)

    def serve(self, request: requests.Request[requests.Reply]) -> requests.Reply | Future[requests.Reply]:
        self._state = request.state
        try:
            return self._routes[type(request)](request)
        finally:
            self._state = ""
            self._held = self._models.held if self._models else 0

    def heartbeat(self) -> Heartbeat:
        """Return what the worker holds and does. Any thread may ask."""
        return Heartbeat(self._held, self._device.used() if self._device else 0, self._state)

    def _describe(self, request: requests.Describe) -> DeviceFacts:
        registry.import_early(vendor_of(self._args.device))
        device = self._device = open_device(self._args.device)
        verify_quant_kernels(device)
        self._route(requests.JoinGroup.served_by(lambda request: self._join(request, device)))
        return rates.describe(device)

    def _open_store(self, request: requests.OpenStore) -> tuple[str, int]:
        listener = socket.create_server((self._address, 0))  # TCPStore's own would listen on every interface
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            self._address,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            **STORE_OPTIONS,
        )
        return self._address, port

    def _join(self, request: requests.JoinGroup, device: Device) -> None:
        member, store = request.member, request.store
        scratch = Path(self._args.scratch)
        for variable, value in network_environment(interface_of(self._address)).items():
            if store is None or variable not in os.environ:  # between machines, the user may know a faster network
                os.environ[variable] = value

        def open_store() -> dist.Store:
            if store is None:
                return dist.FileStore(str(scratch / member.name), len(member.machines))
            return self._store or dist.TCPStore(*store, **STORE_OPTIONS)

        self._route_work(device, ProcessGroups(member, device, open_store, scratch))

    def _route_work(self, device: Device, groups: ProcessGroups) -> None:
        models = self._models = ModelCache(device, self._args.library)
        dit = DiTRunner(device, models, groups)
        text = TextRunner(models)
        vae = VAERunner(device, models, groups.world)

        def measure_memory(request: requests.MeasureMemory) -> requests.MemoryState:
            return requests.MemoryState(device.memory(), available_ram())

        def set_budget(request: requests.SetBudget) -> None:
            models.room = math.inf if request.budget_bytes is None else request.budget_bytes
            if request.free_bytes is not None:
                device.forbid_spilling(request.free_bytes)

        def unload(request: requests.Unload) -> None:
            dit.drop_run()
            models.clear()

        self._route(
            requests.ProbeLinks.served_by(lambda request: groups.probe(request.groups)),
            requests.MeasureMemory.served_by(measure_memory),
            requests.SetBudget.served_by(set_budget),
            requests.Unload.served_by(unload),
            requests.ChooseAttention.served_by(dit.choose_attention),
            requests.LoadDiT.served_by(dit.load),
            requests.ReserveMemory.served_by(dit.reserve),
            requests.BeginSequence.served_by(dit.begin),
            requests.Predict.served_by(dit.predict),
            requests.EndRun.served_by(dit.end),
            requests.EncodeText.served_by(text.encode),
            requests.EncodeVideo.served_by(vae.encode_video),
            requests.DecodeVideo.served_by(vae.decode_video),
            requests.EncodeAudio.served_by(vae.encode_audio),
            requests.DecodeAudio.served_by(vae.decode_audio),
        )
