"""Container images. Begin with `runc`, which has `puller` fill the `image_store` and then starts the container."""
