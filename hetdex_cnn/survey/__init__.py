"""HETDEX's own files: where they lie, and what detection files, shots, spectra and catalogs hold."""
