"""Every public call, one module each."""
