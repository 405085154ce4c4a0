# Options for reading masks.
# A null option is inferred from the files. If they are ambiguous, a message names the option to set.
unlabelled: null  # values or colours to ignore, such as [0] or [[255,255,255]]; [] makes 255 a class
merge: null  # true: all non-zero values form one class, as in instance masks
palette: null  # index or colour: which of the two identifies the class in a palette image
snap: null  # true: mask values are blurred, so assign each to the nearest class value
scribbles: null  # true: the labels are sparse, so the value 0 and pixels outside all shapes are unlabelled
background: null  # true: nodata mask pixels, and pixels outside all geospatial polygons, are background
attribute: null  # the attribute field that contains the class of each geospatial polygon
drawn_on: null  # upright or stored: whether the annotation tool applied the images' EXIF orientation
skip_empty: null  # true: treat all-background masks as unlabelled, and exclude their images
