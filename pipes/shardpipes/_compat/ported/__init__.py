"""torchdata 0.9's datapipes, built on this library's stages. `shardpipes.datapipes` is their public face.

Each stage is a function with torchdata's name and parameters. `names.py` lists them.
"""
