"""Qualcomm: the files for Luxonis's modelconverter, and the QNN compiler's verdict."""

from qopt.vendors.vendor import Vendor, deferred


class Qualcomm(Vendor):
    flags = ("--compiler",)
    records = True
    write = deferred("export", "write")
    finish = deferred("finish", "finish")
    predictor = deferred("archive", "predictor")
    inputs_fed_bgr = deferred("archive", "bgr_inputs")
    observe = deferred("results", "observe")
    review = deferred("compiler", "review")


VENDOR = Qualcomm()
