"""The release catalog and its selection."""
