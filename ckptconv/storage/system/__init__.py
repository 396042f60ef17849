"""All that differs between operating systems. Each of the two modules offers the same names.

The locks are not filelock's, since importing that takes a third as long as a whole `inspect`.
"""

import sys

if sys.platform == "win32":
    from ckptconv.storage.system.windows import *  # noqa: F403
else:
    from ckptconv.storage.system.posix import *  # noqa: F403
