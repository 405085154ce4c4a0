_target_: jcas_torch.data.benchmarks.corel.load
root: null  # a labelled dataset directory; null uses the cache, since there is no archive to download
shuffle: null  # a seed: sample a random 45/10/45 split instead of using the directory's split lists
