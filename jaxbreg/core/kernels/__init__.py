"""Kernel fits that choose their own width and ridge, and the losses. It imports `core`."""
