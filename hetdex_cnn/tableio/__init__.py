"""Users' tables in every format, ours written back, and ``where`` conditions. It does not know HETDEX."""
