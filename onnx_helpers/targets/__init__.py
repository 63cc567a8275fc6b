"""Accelerators: their profiles, the audit against them and the lowering onto them."""
