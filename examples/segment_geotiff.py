"""Segment a GeoTIFF in memory and print each class's area. `cascadegan predict` writes maps.

python examples/segment_geotiff.py CHECKPOINT TILE.tif
"""

import sys

import rasterio

import cascadegan

model = cascadegan.load(sys.argv[1])
labels = model.predict(sys.argv[2])  # (H, W) class indices, 255 where there is no data

with rasterio.open(sys.argv[2]) as tile:
    pixel_area = abs(tile.transform.determinant)  # square metres, if the CRS is in metres
for index, name in enumerate(model.classes):
    print(f"{name:<20} {(labels == index).sum() * pixel_area:12.1f}")
