"""Which kernels a model runs on. It is chosen once, at loading, and every layer is told."""

import dataclasses
from typing import Literal

Platform = Literal["cpu", "gpu", "tpu"]
SLOT_MULTIPLE = 128  # cuBLAS would copy a cache to pad it, and fused kernels read whole tiles.


@dataclasses.dataclass(frozen=True)
class Backend:
    name: Literal["native", "xla", "pallas", "cudnn"] = "xla"
    platform: Platform = "cpu"  # The one that the programs are made for.
    on_cpu: bool = True  # A CPU can run an accelerator's programs, with Pallas interpreted.

    @property
    def is_native(self) -> bool:
        return self.name == "native"

    @property
    def is_fused(self) -> bool:
        """Whether attention is one accelerator kernel."""
        return self.name in ("pallas", "cudnn")

    @property
    def straight_line(self) -> bool:
        """Whether a round takes every draft step, and has no branch on data."""
        return self.platform != "cpu"

    @property
    def joins_keys_and_values(self) -> bool:
        """Side by side, a key and a value of 64 fill a TPU's 128 lanes, and take one write."""
        return self.platform == "tpu"

    def aligned(self, slots: int) -> int:
        return slots + -slots % SLOT_MULTIPLE if self.straight_line else slots


CPU_XLA = Backend()
