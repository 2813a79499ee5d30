"""Rasters and their land-cover labels."""
