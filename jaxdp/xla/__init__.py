"""Every form and threshold that exists for a compiler or a device; docs/design.md lists them."""
