defaults:
  - model: hybrid  # or dino
  - common
  - _self_

input: ???  # a labelled dataset directory, or any directory of images

hydra:
  help:
    header: |-
      Paint strokes in napari, and see the prediction update after each one.

        jcas-paint input=my_data               strokes are saved in my_data/scribbles
        jcas-paint input=my_data model=dino    with pretrained features
