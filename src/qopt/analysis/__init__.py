"""Find where a quantized model loses its accuracy. The manual is docs/analyze.md.

analyzer.py     all of it, from the graphs to the report
original.py     the float model, and which of its tensors the quantized one still has
layer_runner.py any one layer of the quantized model, in integers or in float, on any inputs
survey.py       each tensor's errors and ranges, over all inputs
sensitivity.py  what each source of error costs at the outputs; first_order.py estimates it
costs.py        those costs, the causes that they rank, and the rows of the report
causes/         why a source is as large as it is; fixes.py says what to do about it
findings.py     which of all that is worth telling, and in what order
advice.py       the score, and what to do next: scorer.py measures, trials.py tries fixes, and
                verdict.py words the result
runnable.py     a whole model as a function; answers.py keeps its answers, gallery.py draws them
trace_*.py      folders of traces: reading, writing and comparing them
"""
