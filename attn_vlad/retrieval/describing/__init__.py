"""From photos to local features, packed patches and descriptors."""
