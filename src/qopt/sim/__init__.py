"""Run a QDQ model in integers.

constants.py  fold what does not depend on the inputs, and settle every shape
network.py    group the nodes into layers, between tensors that have a coding
profiles/     each arithmetic: which kernel a layer gets, with which constants
layers/       each kind of layer as steps on arrays, whatever the arithmetic
program.py    fuse the steps, give them memory, and run them
"""
