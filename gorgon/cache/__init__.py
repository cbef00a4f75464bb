"""The JIT cache: folders built once per key, published whole or not at all, and checked before each use.

<home>/jit/<kind>-<hash>/                 an entry: the built files and their record
<home>/jit/.<kind>-<hash>.<random>.tmp/   an entry being built or removed; garbage unless its lock is held
<home>/jit/.locks/<kind>-<hash>           never deleted, since two processes could then lock different files
"""

from gorgon.cache.disk import folder_bytes
from gorgon.cache.policy import JitPolicy
from gorgon.cache.records import RECORD_NAME
from gorgon.cache.store import Cache, CacheEntry, watching

__all__ = ["RECORD_NAME", "Cache", "CacheEntry", "JitPolicy", "folder_bytes", "watching"]
