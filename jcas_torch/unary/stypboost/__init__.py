"""StyP-Boost on word maps: the model, its training and its calibration."""
