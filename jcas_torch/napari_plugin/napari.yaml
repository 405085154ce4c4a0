name: jcas-torch
display_name: jcas-torch
categories: [Annotation, Segmentation]
contributions:
  commands:
    - id: jcas-torch.paint
      title: Paint and segment
      python_name: jcas_torch.napari_plugin.widget:Panel
    - id: jcas-torch.read_mask
      title: Open a predicted mask as labels
      python_name: jcas_torch.napari_plugin.mask_layer:get_reader
    - id: jcas-torch.write_mask
      title: Save labels over a predicted mask
      python_name: jcas_torch.napari_plugin.mask_layer:write_mask
  widgets:
    - command: jcas-torch.paint
      display_name: Paint and segment
  readers:
    - command: jcas-torch.read_mask
      filename_patterns: ["*.png", "*.tif", "*.tiff", "*.nii", "*.nii.gz", "*.zarr"]
      accepts_directories: true
  writers:
    - command: jcas-torch.write_mask
      display_name: corrected mask
      layer_types: [labels]
      filename_extensions: [".png"]
