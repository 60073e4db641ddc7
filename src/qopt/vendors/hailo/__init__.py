"""Hailo: the files for the Dataflow Compiler, and its model scripts."""

from qopt.vendors.vendor import Vendor, deferred


class Hailo(Vendor):
    flags = ("--alls", "--har", "--weights")
    records = True
    write = deferred("export", "write")
    finish = deferred("finish", "finish")
    predictor = deferred("predictor", "predictor")
    observe = deferred("results", "observe")
    review = deferred("shortcuts", "review")
    check_script = deferred("traps", "check_script")


VENDOR = Hailo()
