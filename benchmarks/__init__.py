"""Speed, memory and accuracy, each beside its peer. Run them with `make bench`."""
