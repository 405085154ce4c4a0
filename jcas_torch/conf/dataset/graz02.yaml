_target_: jcas_torch.data.benchmarks.graz02.load
root: null  # a local copy; null downloads the published files into the cache
