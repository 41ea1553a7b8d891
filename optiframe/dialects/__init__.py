"""Other libraries' optimizers, read into specs and written back out.

Each library is a table (`table.Dialect`) from its class names and keywords to a spec's options.
"""

from optiframe.dialects.incoming import from_native
from optiframe.dialects.outgoing import to_stock

__all__ = ["from_native", "to_stock"]
