"""Tensors, ops and recorded programs: everything that does not depend on a device."""
