"""Locks for a server that has no replicas: the data folder's lock keeps out any other."""

from collections.abc import Mapping


class SingleServerLocks:
    async def claim(self, name: str, holder: str, seconds: float) -> bool:
        return True

    async def heartbeat(self, replica: str, body: str, seconds: float) -> None:
        pass

    async def replicas(self) -> list[str]:
        return []

    async def add_service(self, replica: str, call: int, service: Mapping[str, int], seconds: float) -> list[int]:
        return list(service.values())
