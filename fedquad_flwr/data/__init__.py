"""Images: reading and decoding them, caching them, and splitting them among clients.

A reader lists a source's images (`Listing`), `build` decodes them into the cache, and `load` maps
that as a `Dataset`. An argument called `rules` is `data.rules`: 1 reads the files as release 0.2
did, so that its runs keep their pixels and splits, and 2 is the default.
"""
