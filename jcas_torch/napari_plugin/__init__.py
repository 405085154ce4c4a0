"""The napari plugin for painting scribbles."""
