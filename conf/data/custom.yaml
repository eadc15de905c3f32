# Your own images: class folders, a CSV manifest or an .npz. See docs/data.md.
name: custom
