"""The steps of `Segmenter.fit`."""
