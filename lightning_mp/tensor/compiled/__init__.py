"""`torch.compile` on sharded tensors.

Dynamo takes one for an ordinary tensor of the whole shape (`recording.py`), so its graph is that of one device.
`backend.py` decides how to run that graph: compiled on the slices (`slices.py`), with some calls left out
(`pieces.py`), or as it is.
"""
