"""Builds the native module with CMake and Ninja. The metadata is in pyproject.toml."""

import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        destination = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        options = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": destination,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        # --fresh: a cache left by an isolated build names tools that no longer exist.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", self.build_temp]
        subprocess.run([*configure, *defines], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


class BuildWithKernels(build_py):
    """Ships csrc/gpu as torch_tiled/gpu_sources. An in-place build reads it where it is."""

    def run(self) -> None:
        super().run()
        destination = Path(self.build_lib, "torch_tiled", "gpu_sources")
        shutil.rmtree(destination, ignore_errors=True)
        shutil.copytree(ROOT / "csrc" / "gpu", destination)


setup(
    ext_modules=[Extension("torch_tiled._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild, "build_py": BuildWithKernels},
)
