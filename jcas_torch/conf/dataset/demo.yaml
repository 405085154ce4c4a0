_target_: jcas_torch.data.demo.load
root: null  # must be null for the demo; to train on your own directory, add dataset=folder
