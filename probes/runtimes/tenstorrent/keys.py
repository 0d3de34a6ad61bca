"""The keys with which a probe chooses its device."""

from typing import Annotated, Self, get_args

from pydantic import Field, model_validator

from bitwatch.probes.keys import Strict, in_any_case
from bitwatch.probes.runtimes.tenstorrent.target import BoardName


class DeviceKeys(Strict):
    plan: Annotated[BoardName, in_any_case(get_args(BoardName))] | None = None
    device_id: int = Field(default=0, ge=0, lt=1024)
    l1_small_size: int = Field(default=32768, ge=0, le=1 << 20)

    @model_validator(mode="after")
    def _the_mock_is_alone(self) -> Self:
        if self.plan and self.device_id:
            raise ValueError("a plan has only one device. Remove device_id.")
        return self
