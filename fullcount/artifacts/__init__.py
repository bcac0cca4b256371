"""All that we store: the layout of artifacts, their manifests, and the Examples artifact."""
