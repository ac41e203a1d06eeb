"""The public calls that span layers."""
