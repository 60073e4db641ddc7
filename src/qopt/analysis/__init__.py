"""Find where a quantized model loses its accuracy. The manual is docs/analyze.md.

original.py     the float model, and which of its tensors the quantized one still has
stepper.py      any one layer of the quantized model, in integers or in float, on any inputs
survey.py       each tensor's errors and ranges, over all inputs
sensitivity.py  what each source of error costs at the outputs
causes/         why a source is as large as it is; cures.py says what to do about it
findings.py     which of all that is worth telling, and in what order
trace_*.py      the comparison of two folders of traces
"""
