defaults:
  - common
  - masks@dataset
  - _self_

checkpoint: ???  # path of a model.safetensors file
input: ???  # an image, or a directory that is searched recursively
output: segmented
overlays: false  # true: also write each image with its predicted labels overlaid
probabilities: false  # true: also write each image's class probabilities
mask_format: auto  # tiff: raw class values instead of palette PNGs; png: PNG masks even for GeoTIFF inputs
objects: false  # true: also write objects.csv, and an instance map of object ids for each image
split: false  # true, or a list of classes such as [nucleus]: separate touching round objects
min_size: 0  # omit objects of fewer pixels, or voxels; the mask keeps them
outlines: null  # geojson: also write each object's polygon for QuPath or a GIS; imagej: as ROIs for Fiji
masks: null  # a directory of ground-truth masks to score against, read with the dataset.* options
styles: null  # a styles.csv; by default the one in the input directory, or next to its images/ directory
resample: true  # false: ignore the pixel size in the files' metadata
match_channels: true  # false: take channels by index, whatever their names
overwrite: false  # true: remove conflicting results of other inputs from the output directory

hydra:
  help:
    header: |-
      Segment an image or a directory of images.

        infer.py checkpoint=runs/mine/model.safetensors input=photos output=segmented
        infer.py checkpoint=... input=photos overlays=true probabilities=true    more files for each image
        infer.py checkpoint=... input=photos objects=true split=true             count and measure objects
        infer.py checkpoint=... input=photos min_size=20 outlines=geojson        export objects as polygons
        infer.py checkpoint=... input=my_data/images masks=my_data/masks         score the results
