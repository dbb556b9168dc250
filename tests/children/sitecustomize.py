"""Every process that a test starts runs this, and so imports PyTorch as quickly as `tssl` itself does."""

import gc

gc.set_threshold(100_000)
