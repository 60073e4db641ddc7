"""Build the kernels' C extension. If that fails, qopt still installs, and runs them in numba."""

from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup

native = Extension(
    "qopt.kernels._native",
    sources=["src/qopt/kernels/_native.pyx", *sorted(glob("csrc/*.c"))],
    depends=sorted(glob("csrc/*.h")),
    include_dirs=["csrc"],
    # csrc/qopt.h says why the results depend on -fwrapv and -ffp-contract=off.
    extra_compile_args=[
        *("-O3", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing", "-pthread"),
        "-g0",  # Python's own -g would only make the build slower and the wheel larger
    ],
    extra_link_args=["-pthread"],
)
(native,) = cythonize([native], build_dir="build/cython")
native.optional = True  # cythonize does not copy it

setup(packages=[*find_packages("src"), "qopt._rules"], ext_modules=[native])
