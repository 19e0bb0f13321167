"""The unit that this process was started to compile."""

import json
import os

from shardwell.kernels.cpu.target import FORMATS, Target

_request = json.loads(os.environ["SHARDWELL_CPU_UNIT"])

MODULES: list[str] = _request["modules"]
TARGET = Target(**_request["target"])
FORMAT: str = _request["format"]

X86 = TARGET.triple.startswith("x86")
PANEL = TARGET.panel
STRIP = TARGET.strip
TILE_ROWS = TARGET.tile_rows
QUANTIZED = FORMATS[FORMAT].quantized
INTEGER = FORMATS[FORMAT].integer
PAIRED = FORMATS[FORMAT].paired
ELEMENT = "bfloat16" if PAIRED else FORMAT  # of dense weights, or of the KV cache
HEADER_BYTES = FORMATS[FORMAT].header_bytes(PANEL)
STEP_BYTES = PANEL * FORMATS[FORMAT].bits // 8  # one input's weights in a panel
