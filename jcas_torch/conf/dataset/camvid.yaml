_target_: jcas_torch.data.benchmarks.camvid.load
root: null  # a local copy; null downloads the published files into the cache
