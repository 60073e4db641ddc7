"""Run a QDQ model in integers.

network.py    group the nodes into layers, between tensors that are held in integers
profiles/     each arithmetic: which kernel a layer gets, with which constants
layers/       each kind of layer as steps on arrays, whatever the arithmetic
program.py    fuse the steps, give them memory, and run them
"""
