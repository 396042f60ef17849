"""Lowering a program of Core ATen, as torch.export gives it, to our own primitives.

The program is exported for a batch of one, so all its shapes are plain numbers. Each of its
tensors then becomes a value of that whole shape, behind the batch axis that every value has. So
nothing here needs to know which of a tensor's axes was the batch's.
"""
