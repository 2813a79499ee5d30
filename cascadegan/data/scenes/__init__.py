"""A small 3D world, rendered from above and from the street with exact labels."""
