kind: cutting_plane
