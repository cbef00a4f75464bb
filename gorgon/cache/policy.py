"""When the JIT cache may be read and written."""

import enum
import os

from gorgon.errors import GorgonError


class JitPolicy(enum.Enum):
    ON = "ON"  # build on a miss
    OFF = "OFF"  # neither build nor look
    REDO = "REDO"  # build even on a hit
    READONLY = "READONLY"  # use hits and write nothing

    @classmethod
    def from_environment(cls) -> "JitPolicy":
        for variable in ("GORGON_JIT_POLICY", "MLC_JIT_POLICY"):
            if value := os.environ.get(variable, "").strip():
                if value.upper() not in cls.__members__:
                    raise GorgonError(f"{variable} is {value!r}; set it to ON, OFF, REDO or READONLY")
                return cls[value.upper()]
        return cls.ON
