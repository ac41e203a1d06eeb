"""Reading bytes from HDF5 tables, and adding columns to them safely. It does not know HETDEX."""
